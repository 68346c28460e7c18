"""Screening narrows a pool that is mostly empty, but not one from another camera."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from mmengine.config import Config

from mmssod.apis.train import build_runner, train_detector
from mmssod.cli import main
from mmssod.config.baseline import convert_to_baseline
from mmssod.data.image_set import ImageSet, PackedPaths, compute_offsets
from mmssod.data.load import LoadedData, load_data
from mmssod.data.shapes import generate_shapes_dataset
from mmssod.engine import screening
from mmssod.engine.run_directory import RunDirectory
from mmssod.engine.screening import DUPLICATE_THRESHOLD, FeatureSimilarity
from mmssod.errors import UserError
from tests.engine.subprocesses import (
    assert_nested_equal,
    load_checkpoint_state,
    run_ranks,
    train_until_sigterm,
)
from tests.tiny import make_tiny_config

SIMILAR_COUNT, DISSIMILAR_COUNT = 55, 345


def normalize_vector(vector):
    return vector / max(np.linalg.norm(vector), 1e-12)


def test_similarity_matches_reference_implementation():
    rng = np.random.default_rng(0)
    labeled, pool, class_mask = rng.random((9, 12)), rng.random((20, 12)), rng.random((9, 3)) < 0.4
    labeled[1], class_mask[:2] = labeled[0] + 0.01, True
    center = np.mean([normalize_vector(vector) for vector in pool], axis=0)
    vectors = [normalize_vector(normalize_vector(vector) - center) for vector in labeled]

    def compute_score(vector, references):
        sums = [
            sum((vectors[i] for i in references if class_mask[i, c]), np.zeros(12))
            for c in range(3)
        ]
        return max(normalize_vector(total) @ vector for total in sums)

    held_out_scores = [
        compute_score(v, [i for i in range(9) if vectors[i] @ v < DUPLICATE_THRESHOLD])
        for v in vectors
    ]
    fitted = FeatureSimilarity(
        torch.tensor(labeled).float(), torch.tensor(class_mask), torch.tensor(pool).float()
    )
    assert fitted.threshold == pytest.approx(np.median(held_out_scores), abs=1e-5)
    assert fitted.lower_threshold == pytest.approx(sorted(held_out_scores)[2], abs=1e-5)
    expected = [
        compute_score(normalize_vector(normalize_vector(vector) - center), range(9))
        for vector in pool
    ]
    assert fitted(torch.tensor(pool).float()).tolist() == pytest.approx(expected, abs=1e-5)


def test_duplicate_labeled_images_do_not_raise_threshold():
    features = torch.rand(208, 64, generator=torch.Generator().manual_seed(0))
    labeled, pool = features[:8], features[8:]
    without_duplicates, with_duplicates = (
        FeatureSimilarity(labeled.tile(n, 1), torch.ones(8 * n, 1), pool).threshold for n in (1, 3)
    )
    assert with_duplicates == pytest.approx(without_duplicates, abs=1e-5)


@pytest.fixture(scope='module')
def root(tmp_path_factory):
    """Shapes, a directory of many more, and one of red noise with one invalid file."""
    root = tmp_path_factory.mktemp('pools')
    generate_shapes_dataset(root, labeled=12, unlabeled=SIMILAR_COUNT, val=4)
    generate_shapes_dataset(root / 'more', labeled=1, unlabeled=200, val=1, seed=1)
    (root / 'others').mkdir()
    for number, noise in enumerate(
        np.random.default_rng(0).integers(40, size=(DISSIMILAR_COUNT, 64, 64, 3))
    ):
        cv2.imwrite(str(root / f'others/red{number}.png'), np.uint8(noise + np.array([0, 0, 215])))
    (root / 'others/red0.png').write_text('not an image')
    return root


@pytest.fixture
def make_config(root, tmp_path):
    def make_config(name='run', root=root, **options):
        # Enough samples to examine the whole pool, in few steps.
        settings = dict(
            data__unlabeled__others=dict(path='others'),
            train_dataloader__batch_size=102,
            train_dataloader__sampler__source_ratio=(2, 100),
        )
        return make_tiny_config('recommended', root, tmp_path / name, **{**settings, **options})

    return make_config


def get_training_pool(cfg):
    return list(build_runner(cfg).train_loop.dataloader.dataset.data.unlabeled.paths)


def test_selection_is_preserved_after_resume_and_data_move(
    make_config, root, tmp_path, monkeypatch
):
    train_detector(make_config('uninterrupted'))
    kept_paths = RunDirectory(tmp_path / 'uninterrupted').screened_file.read_text().split()
    assert 50 <= len(kept_paths) <= SIMILAR_COUNT and not any(
        'others' in path for path in kept_paths
    )
    train_until_sigterm(make_config(), 3)
    moved = shutil.copytree(root, tmp_path / 'moved')
    with monkeypatch.context() as patch:
        patch.delattr(screening, 'select_similar_images')
        assert get_training_pool(make_config(resume=True)) == kept_paths
        train_detector(make_config(root=moved, resume=True))
    assert_nested_equal(
        *(load_checkpoint_state(tmp_path / name)['state_dict'] for name in ('run', 'uninterrupted'))
    )
    [warning] = RunDirectory(tmp_path / 'run').read_history('warning')
    assert (
        f'only the {len(kept_paths)} most similar of {SIMILAR_COUNT + DISSIMILAR_COUNT}'
        in warning['message']
    )
    assert main(['report', str(tmp_path / 'run'), '-o', str(tmp_path / 'report.html')]) == 0
    page = (tmp_path / 'report.html').read_text()
    assert f'(screened down to {len(kept_paths)})' in page and 'Kept and rejected boxes' in page

    for number in range(10):
        (moved / f'more/unlabeled/{number:04}.jpg').rename(moved / f'others/new{number}.jpg')
    rescreened = get_training_pool(make_config(root=moved, resume=True))
    assert any('/new' in path for path in rescreened) and not any(
        '/red' in path for path in rescreened
    )
    train_detector(make_config(root=moved, resume=True, screening=None))
    assert not RunDirectory(tmp_path / 'run').screened_file.exists()


def test_similar_pool_is_not_screened(make_config):
    assert (
        len(get_training_pool(make_config(data__unlabeled__others=dict(path='more/unlabeled'))))
        == SIMILAR_COUNT + 200
    )


CAMERA_CHANGES = dict(
    jpeg=lambda image: cv2.imdecode(
        cv2.imencode('.jpg', image, [cv2.IMWRITE_JPEG_QUALITY, 40])[1], 1
    ),
    blur=lambda image: cv2.GaussianBlur(image, (0, 0), 1),
    rotation=np.rot90,
    color_cast=lambda image: image * np.array([0.7, 1, 1.25]),
    gray=lambda image: cv2.cvtColor(image, cv2.COLOR_BGR2GRAY),
    noise=lambda image: image + np.random.default_rng(int(image.sum())).normal(0, 12, image.shape),
    resolution=lambda image: cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA),
)


@pytest.mark.parametrize('change', CAMERA_CHANGES)
def test_pool_from_another_camera_is_not_screened(make_config, root, tmp_path, change):
    for file in sorted((root / 'more/unlabeled').iterdir())[:128]:
        pixels = CAMERA_CHANGES[change](cv2.imread(str(file)))
        cv2.imwrite(str(tmp_path / f'{file.stem}.png'), pixels.clip(0, 255).astype(np.uint8))
    cfg = make_config()
    cfg.data.unlabeled = dict(camera=dict(path=str(tmp_path)))
    assert len(get_training_pool(cfg)) == 128


def test_screening_is_optional_and_validates_below(make_config):
    assert len(get_training_pool(make_config(screening=None))) == SIMILAR_COUNT + DISSIMILAR_COUNT
    convert_to_baseline(baseline := make_config())
    assert build_runner(baseline).screened == {}
    with pytest.raises(UserError, match=r'screening\.below must be a number from 0 to 1'):
        build_runner(make_config(screening__below=50))


def test_selection_is_independent_of_world_size(make_config, tmp_path):
    options = dict(train_cfg__max_iters=6, train_dataloader__batch_size=51)
    assert [status for status, _ in run_ranks(make_config(**options))] == [0, 0]
    kept_paths = RunDirectory(tmp_path / 'run').screened_file.read_text().split()
    assert kept_paths == get_training_pool(make_config('single_process'))


def test_extended_run_is_screened_and_fine_tuned_run_is_not(make_config, tmp_path):
    train_detector(make_config(train_cfg__max_iters=2))
    assert len(get_training_pool(make_config(resume=True))) <= SIMILAR_COUNT
    train_detector(make_config('tuned', load_from=str(tmp_path / 'run'), train_cfg__max_iters=2))
    assert (
        len(get_training_pool(make_config('tuned', resume=True)))
        == SIMILAR_COUNT + DISSIMILAR_COUNT
    )


@pytest.fixture
def select_images(monkeypatch):
    """Run `select_similar_images` on synthetic features. The first images have an object."""

    def make_image_set(counts):
        paths, size = PackedPaths(map(str, range(len(counts)))), sum(counts)
        base_images = ImageSet(
            paths, np.ones((len(counts), 2)), np.arange(len(counts)), compute_offsets(counts)
        )
        return replace(base_images, labels=np.zeros(size, int), crowd=np.zeros(size, bool))

    def select_images(positive_count, empty_count, positive_fraction, max_candidates=2000, seed=0):
        counts = [
            [1] * positive_count + [0] * empty_count,
            [int(n < positive_fraction * 2000) for n in range(2000)],
        ]
        data = LoadedData(('thing',), *map(make_image_set, counts))
        generator = torch.Generator().manual_seed(seed)
        features = torch.randn(2, 2000, 64, generator=generator)

        def extract_features(
            model, cfg, part, indices, reduce_features=lambda x: x, make_views=None
        ):
            rows = features[int(part is data.unlabeled), indices]
            rows[:, 0] += 5 * torch.from_numpy(np.diff(part.offsets)[indices])
            if make_views is not None:
                rows = rows[:, None].expand(-1, 6, -1)
            return indices, reduce_features(rows)

        monkeypatch.setattr(screening, '_extract_features', extract_features)
        model, cfg = (
            SimpleNamespace(teacher=torch.nn.Identity(), intensity_range='dtype'),
            Config(dict(screening=dict(below=0.5))),
        )
        return screening.select_similar_images(model, data, cfg, max_candidates)

    return select_images


def test_kept_count_scales_with_labeled_empty_fraction(select_images):
    kept = select_images(200, 0, 0.15)
    assert len(kept) == pytest.approx(150, abs=30) and kept.max() < 300
    assert len(select_images(200, 100, 0.15)) == pytest.approx(1.5 * len(kept), abs=20)
    assert len(select_images(200, 0, 0.15, max_candidates=1000)) == pytest.approx(
        len(kept) / 2, abs=20
    )
    assert len(select_images(200, 0, 0)) == 50


@pytest.mark.parametrize('case', [(200, 0, 0.7), (200, 1200, 0.15), (4, 0, 0.15)])
def test_pool_is_kept_at_expected_fraction_or_low_label_count(select_images, case):
    assert select_images(*case) is None


def test_false_screening_rate_with_six_labels(select_images):
    assert sum(select_images(6, 0, 1, seed=seed) is not None for seed in range(200)) <= 10


def make_surface_image(seed):
    """Return a fine horizontal grain with one dark defect, as in surface inspection."""
    rng = np.random.default_rng(seed)
    texture = rng.normal(0, 1, (64, 1, 1)) + rng.normal(0, 0.7, (64, 64, 3))
    image = 120 + rng.normal(0, 4, 3) + 15 * texture
    x, y = rng.integers(4, 44, 2).tolist()
    image[y : y + 16, x : x + 16] -= 60
    return image.clip(0, 255).astype(np.uint8), [x, y, 16, 16]


@pytest.mark.parametrize('change', ['rotation', 'blur', 'jpeg'])
def test_fine_texture_from_another_camera_is_not_screened(make_config, tmp_path, change):
    """Unlike the shapes, these images vary about as much as the camera changes them."""
    (tmp_path / 'pool').mkdir()
    images, annotations = [], []
    for index in range(168):
        image, box = make_surface_image(index)
        if index < 40:
            cv2.imwrite(str(tmp_path / f'{index}.png'), image)
            images.append(dict(id=index, file_name=f'{index}.png'))
            annotations.append(dict(image_id=index, category_id=1, bbox=box))
        else:
            cv2.imwrite(str(tmp_path / f'pool/{index}.png'), CAMERA_CHANGES[change](image).copy())
    content = dict(images=images, annotations=annotations, categories=[dict(id=1, name='defect')])
    (tmp_path / 'labeled.json').write_text(json.dumps(content))
    data = load_data(
        dict(root=tmp_path, labeled=dict(path='labeled.json'), unlabeled=dict(a=dict(path='pool')))
    )
    model = build_runner(make_config(screening=None)).model
    assert screening.select_similar_images(model, data, make_config(), 128) is None
