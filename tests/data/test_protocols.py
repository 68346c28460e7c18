"""Each dataset config on a synthetic copy of its layout, and on real data if available."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from mmengine import Config

from mmssod.data.detections import Detections
from mmssod.data.load import load_data, load_withheld_truth
from mmssod.evaluation import build_evaluator
from tests import synthetic_datasets

CONFIGS = Path(__file__).parents[2] / 'configs' / '_base_' / 'datasets'
COUNTS = {
    'coco-partial': ('coco', 4, 38, 8),
    'coco-additional': ('coco', 42, 10, 8),
    'coco-35k': ('coco', 14, 28, 8),
    'voc07-small': ('VOCdevkit', 25, 23, 12),
    'voc0712': ('VOCdevkit', 75, 10, 20),
    'voc0712-coco20': ('VOCdevkit', 75, 10 + 17, 20),
    'neu-det': ('neu-det', 18, 30, 12),
    'bccd': ('bccd', 9, 15, 6),
}


@pytest.fixture(scope='module')
def downloads(tmp_path_factory):
    directory = tmp_path_factory.mktemp('downloads')
    for name in 'voc0712-coco20', 'neu-det', 'bccd':
        synthetic_datasets.make_protocol(name, directory)
    return directory


def load_dataset_config(name, root, **changes):
    result = Config.fromfile(CONFIGS / f'{name}.py')
    changes = {f'data.{key.replace("__", ".")}': value for key, value in changes.items()}
    result.merge_from_dict({'data.root': str(root), **changes})
    return result


def count_images(data):
    return len(data.labeled), len(data.unlabeled), len(data.val)


@pytest.mark.parametrize('name', [path.stem for path in sorted(CONFIGS.glob('*.py'))])
def test_dataset_config_loads_and_evaluates(downloads, name):
    directory, *counts = COUNTS[name]
    cfg = load_dataset_config(name, downloads / directory)
    assert set(cfg) == {'data', 'val_evaluator'}
    data = load_data(cfg.data)
    assert count_images(data) == tuple(counts)
    paths = [*data.labeled.paths, *data.unlabeled.paths, *data.val.paths]
    assert len(set(paths)) == len(paths)
    assert all(Path(path).is_file() for path in paths)
    assert (data.unlabeled.classes, len(data.unlabeled.boxes)) == ((), 0)
    val = data.val
    assert data.labeled.classes == val.classes == data.classes
    perfect = Detections(val.box_images, val.boxes, np.ones(len(val.labels)), val.labels)
    assert build_evaluator(cfg.val_evaluator)(val, perfect)['AP'] == pytest.approx(1)
    assert list(load_data(cfg.data, ['val']).val.paths) == list(val.paths)


def test_coco_35k_labels_the_images_of_val2014(downloads):
    data = load_data(load_dataset_config('coco-35k', downloads / 'coco').data)
    assert sorted(data.labeled.ids) == list(range(3, 43, 3))


def test_published_folds_count_positions_among_the_annotated_images(downloads):
    changes = dict(split__type='Published', split__path='COCO_supervision.txt', fold=0)
    data = load_data(load_dataset_config('coco-partial', downloads / 'coco', **changes).data)
    assert sorted(data.labeled.ids) == [1, 4, 18, 40]
    assert sorted([*data.labeled.ids, *data.unlabeled.ids]) == list(range(1, 41))


def test_load_data_reads_mmdetection_split_files(downloads, tmp_path):
    content = json.loads((downloads / 'coco/annotations/instances_train2017.json').read_text())
    files = [tmp_path / f'instances_train2017.1@10{end}.json' for end in ('', '-unlabeled')]
    for file, ids in zip(files, [range(1, 5), range(5, 43)]):
        images = [image for image in content['images'] if image['id'] in ids]
        annotations = [
            annotation for annotation in content['annotations'] if annotation['image_id'] in ids
        ]
        file.write_text(json.dumps(content | dict(images=images, annotations=annotations)))
    unlabeled = dict(path=str(files[1]), images='train2017')
    changes = dict(labeled__path=str(files[0]), unlabeled__rest=unlabeled, split=None)
    data = load_data(load_dataset_config('coco-partial', downloads / 'coco', **changes).data)
    assert sorted(data.labeled.ids) == [1, 2, 3, 4]
    assert sorted(data.unlabeled.ids) == list(range(5, 43))
    assert len(data.unlabeled.boxes) == 0


def test_load_data_is_independent_of_withheld_annotations(downloads, tmp_path):
    root = shutil.copytree(downloads / 'coco', tmp_path / 'coco')
    section = load_dataset_config('coco-partial', root).data
    before, truth = load_data(section), load_withheld_truth(section)
    file = root / section.labeled.path
    coco = json.loads(file.read_text())
    for annotation in coco['annotations']:
        if annotation['image_id'] not in before.labeled.ids:
            annotation.update(bbox=[1, 2, 3, 4], category_id=1)
    file.write_text(json.dumps(coco))
    after = load_data(section)
    for part in 'labeled', 'unlabeled':
        old, new = (vars(getattr(data, part)) for data in (before, after))
        np.testing.assert_equal(*(item | dict(paths=list(item['paths'])) for item in (old, new)))
    assert list(truth.paths) == list(before.unlabeled.paths)
    assert not np.array_equal(truth.boxes, load_withheld_truth(section).boxes)


def test_voc07_small_folds_share_one_hold_out(downloads):
    def load_protocol(**changes):
        return load_data(
            load_dataset_config('voc07-small', downloads / 'VOCdevkit', **changes).data
        )

    first, second, fully_labeled = load_protocol(), load_protocol(fold=2), load_protocol(split=None)
    assert list(first.val.paths) == list(second.val.paths) == list(fully_labeled.val.paths)
    assert set(first.labeled.paths) != set(second.labeled.paths)
    assert set(fully_labeled.labeled.paths) == {*first.labeled.paths, *first.unlabeled.paths}
    assert set(load_protocol(hold_out__seed=1).val.paths) != set(first.val.paths)
    assert np.bincount(first.labeled.labels[~first.labeled.difficult]).tolist() == [5] * 5
    by_percent = load_protocol(split__type='Percent', split__percent=25, split__images=None)
    assert count_images(by_percent) == (12, 36, 12)


@pytest.mark.parametrize(
    'name, directory, changes, expected',
    [
        ('coco-partial', 'coco-tiny', {}, (8, 72, 80)),
        ('coco-partial', 'coco-tiny', dict(split__percent=1), (1, 79, 80)),
        ('voc07-small', 'voc07-320', {}, (25, 1086, 278)),
        ('neu-det', 'neu-det', {}, (18, 1421, 360)),  # one image repeats a held-out one
    ],
)
def test_dataset_config_image_counts_on_real_data(shared_data, name, directory, changes, expected):
    assert (
        count_images(load_data(load_dataset_config(name, shared_data / directory, **changes).data))
        == expected
    )


def test_coco_additional_and_35k_image_counts_on_real_data(shared_data, tmp_path):
    """coco-tiny has neither unlabeled2017 nor val2014, so its own files replace them."""
    root = shared_data / 'coco-tiny'
    substitute = dict(path='annotations/instances_train2017.json', images='train2017')
    additional = load_dataset_config('coco-additional', root, unlabeled__coco=substitute)
    assert count_images(load_data(additional.data)) == (80, 80, 80)
    images = json.loads((root / substitute['path']).read_text())['images'][:24]
    val2014 = synthetic_datasets.write_text(
        tmp_path / 'val2014.json', json.dumps(dict(images=images))
    )
    assert count_images(
        load_data(load_dataset_config('coco-35k', root, split__path=str(val2014)).data)
    ) == (24, 56, 80)
