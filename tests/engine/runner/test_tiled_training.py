import json

import numpy as np
import pytest

from mmssod.apis.train import build_runner
from mmssod.data.images import read_image
from mmssod.data.tile_paths import parse_tile_path
from mmssod.data.tiling import Tiling
from mmssod.engine.inference import detect_files
from mmssod.engine.screening import select_similar_images
from tests import tiny_refiners  # noqa: F401
from tests.tiny import make_tiny_config

TILING = dict(size=40, max_background=0.1)


@pytest.fixture(scope='module')
def runner(shapes, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp('tiled') / 'run'
    runner = build_runner(
        make_tiny_config('recommended', shapes, work_dir, data__tiling=TILING, screening=None)
    )
    runner.fit()
    return runner


def test_batches_are_tiles_and_the_split_is_whole_images(runner):
    batch = next(iter(runner.train_loop.dataloader))
    assert all(parse_tile_path(path)[1] for path in batch['labeled'])
    assert all(parse_tile_path(path)[1] for path in runner.refinement.pool.paths)
    split = json.loads(runner.run_directory.split_file.read_text())
    assert len(split['labeled']) == len(split['val']) == runner.metrics['images'] == 6
    start = runner.run_directory.read_history('start')[0]
    assert (start['labeled'], start['unlabeled'], start['unlabeled_used']) == (6, 10, 10)


def test_quotas_follow_the_box_density_of_all_tiles(runner):
    tiles, quota_filter = runner.data.labeled, runner.model.filters['cls']['presence'].best
    sampler = runner.train_loop.dataloader.sampler
    epoch = sampler._streams[0].tile_epochs.sample_order(np.random.default_rng(0))
    box_counts = np.diff(tiles.offsets)
    assert len(epoch) < len(tiles)
    assert quota_filter.share * box_counts[epoch].mean() == pytest.approx(box_counts.mean())


def test_one_tile_gives_the_untiled_detections(runner):
    arguments = (
        runner.model.eval(),
        runner.data.val.paths,
        runner.cfg.data.scale,
        ['student'],
        [3],
    )
    (expected,) = detect_files(*arguments)
    (actual,) = detect_files(*arguments, tiling=Tiling((4096, 4096)))
    assert (actual.index, actual.size) == (expected.index, expected.size)
    assert len(expected.detections['student'])
    for name in ('images', 'boxes', 'scores', 'labels'):
        np.testing.assert_allclose(
            *(getattr(result.detections['student'], name) for result in (actual, expected)), 1e-5
        )


def test_tiled_files_exceed_the_detection_limit_and_skip_unreadable_ones(runner):
    paths, unreadable = ['missing.jpg', runner.data.val.paths[0]], []
    (result,) = detect_files(
        runner.model.eval(),
        paths,
        runner.cfg.data.scale,
        ['teacher', 'student'],
        on_unreadable=lambda path, _: unreadable.append(path),
        tiling=runner.tiling,
    )
    assert unreadable == ['missing.jpg']
    assert result.size == read_image(paths[1]).shape[1::-1]
    assert len(result.detections['student']) > runner.cfg.model.detector.test_cfg.rcnn.max_per_img


def test_screening_and_refiners_read_tiles(make_config, monkeypatch):
    refiners = dict(components=dict(type='ConnectedComponentRefiner'))
    cfg = make_config(
        'recommended', data__tiling=TILING, model__refiners=refiners, refinement__cache_size_gb=0
    )
    cfg.data.scale = (40, 40)
    runner, shapes = build_runner(cfg), set()
    refiner = runner.model.refiners['components']
    encode = refiner.encode
    monkeypatch.setattr(refiner, 'encode', lambda image: shapes.add(image.shape) or encode(image))
    runner.refinement.start_round(lambda: None)
    assert (40, 40, 3) in shapes
    assert len(runner.data.unlabeled) > 100  # or screening would be skipped

    paths = []
    monkeypatch.setattr(
        'mmssod.datasets.inference_dataset.read_image',
        lambda path, *args: paths.append(path) or read_image(path, *args),
    )
    select_similar_images(runner.model, runner.data, cfg, max_candidates=1000)
    assert set(paths) >= set(runner.data.unlabeled.paths)
