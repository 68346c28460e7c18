import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from mmssod.data import load
from mmssod.data.formats import coco
from mmssod.data.load import load_data
from mmssod.errors import UserError
from tests.synthetic_datasets import write_coco, write_image

TRAIN = {1: ['cat'], 2: ['dog', 'cat'], 3: [], 4: ['dog'], 5: ['cat']}


def write_part(root, part, contents, classes):
    write_coco(root / 'annotations' / f'{part}.json', root / part, contents, classes)


@pytest.fixture
def data(tmp_path):
    write_part(tmp_path, 'train', TRAIN, ['cat', 'dog'])
    write_part(tmp_path, 'val', {11: ['DOG'], 12: ['Cat', 'DOG']}, ['DOG', 'unused', 'Cat'])
    for index in range(3):
        write_image(tmp_path / 'photos' / f'{index}.jpg', [])
    return dict(
        root=str(tmp_path),
        scale=(64, 64),
        labeled=dict(path='annotations/train.json', images='train'),
        unlabeled=dict(photos=dict(path='photos'), removed=None),
        val=dict(path=str(tmp_path / 'annotations/val.json'), images='val'),
    )


def get_label_names(images):
    return [images.classes[label] for label in images.labels]


@pytest.mark.parametrize('classes', [None, ('dog', 'cat'), ['CAT', 'Dog']])
def test_classes_are_matched_by_name(data, classes):
    loaded = load_data(data | dict(classes=classes))
    assert loaded.classes == tuple(classes or ('cat', 'dog'))
    assert ' '.join(get_label_names(loaded.labeled)).lower() == 'cat dog cat dog cat'
    assert ' '.join(get_label_names(loaded.val)).lower() == 'dog cat dog'
    assert (len(loaded.labeled), len(loaded.unlabeled), loaded.problems) == (5, 3, [])


def test_subset_keeps_or_drops_images_of_other_classes(data):
    boxes, images = (load_data(data | dict(classes='dog', subset=s)) for s in ('boxes', 'images'))
    assert np.diff(boxes.labeled.offsets).tolist() == [0, 1, 0, 1, 0]
    assert images.labeled.ids.tolist() == [2, 4]
    np.testing.assert_array_equal(images.labeled.boxes, load_data(data).labeled.boxes[[1, 3]])


def test_val_only_class_must_be_in_data_classes(data, tmp_path):
    write_part(tmp_path, 'val', {11: ['dogs', 'cat']}, ['cat', 'dogs'])
    with pytest.raises(UserError, match=r"val.json has boxes of 'dogs'.*train.json.*mean 'dog'"):
        load_data(data)
    problems = load_data(data | dict(classes=['cat', 'dog', 'dogs'])).problems
    assert sorted(map(str, problems)) == [
        'The labeled images have no boxes of dogs, which cannot be learned.',
        'The validation images have no boxes of dog, which cannot be scored.',
    ]


@pytest.mark.parametrize(
    'changes, message',
    [
        (dict(unlabelled={}), "Did you mean 'unlabeled'"),
        (dict(splt=None), "Did you mean 'split'"),
        (dict(val=dict(path='x', image='y')), "data.val. Did you mean 'images'"),
        (dict(val=dict(images='y')), 'data.val.path is missing'),
        (dict(val='val.json'), 'data.val must be a dict'),
        (dict(labeled=None), 'data.labeled is missing'),
        (dict(labeled=dict(path='nowhere.json')), 'no file or directory'),
        (dict(unlabeled=dict(path='photos')), 'has a name'),
        (dict(unlabeled=dict(a=dict(path='annotations/train.json', holding='cats'))), "mean 'cat'"),
        (dict(split=dict(type='percent', percent=1)), "Did you mean 'Percent'"),
        (dict(split=dict(type='Percent', precent=1)), "Did you mean 'percent'"),
        (dict(split=dict(type='PerClass', images=1, percent=1)), "key 'percent'"),
        (dict(split=dict(type='Percent', percent='10%')), 'must be a number above 0'),
        (dict(split=dict(type='Percent', percent=0)), 'must be a number above 0'),
        (dict(split=dict(type='Published', percent=1)), 'data.split.path is missing'),
        (dict(split=dict(type='Coco35k', path='annotations/val.json')), 'has none of'),
        (dict(fold=[1, 2]), 'data.fold must be an integer'),
        (dict(hold_out=dict(share=0.5)), 'both set'),
        (dict(val=None, hold_out=dict(share=20)), 'data.hold_out.share must be'),
        (dict(val=None, hold_out=dict(share=1)), 'data.hold_out.share must be'),
        (dict(classes=['cat']), "boxes of 'DOG'.*data.subset=boxes"),
        (dict(classes=['cat', 'dog', 'cow']), "data.classes lists 'cow'"),
        (dict(classes=['cta'], subset='boxes'), "lists 'cta'.*Did you mean 'cat'"),
        (dict(classes=['unused'], subset='boxes'), 'have no boxes'),
        (dict(val=dict(path='annotations/train.json')), 'none is left to train on'),
    ],
)
def test_load_data_rejects_invalid_config(data, changes, message):
    with pytest.raises(UserError, match=message):
        load_data(data | changes)


def test_load_data_reads_only_required_files_once(data, tmp_path, monkeypatch):
    reads, read = Counter(), coco.read_file

    def count_reads(path, options):
        reads[path.rpartition('/')[2]] += 1
        return read(path, options)

    monkeypatch.setattr(coco, 'read_file', count_reads)
    sources = dict(dogs=data['labeled'] | dict(holding='dog'))
    assert len(load_data(data | dict(unlabeled=sources)).unlabeled) == 2
    assert reads == {'train.json': 1, 'val.json': 1}
    shutil.rmtree(tmp_path / 'photos')
    assert len(load_data(data, ['labeled', 'val']).labeled) == 5
    for section in data, dict(labeled=dict(path=tmp_path)):
        reads.clear()
        assert len(load_data(section, ['val']).val) == 2
        assert reads == {'val.json': 1}


def test_source_val_part_takes_precedence_over_hold_out(data, tmp_path):
    source = dict(path=tmp_path)
    for section in dict(labeled=source), dict(labeled=data['labeled'], val=source, root=tmp_path):
        loaded = load_data(section)
        assert (len(loaded.labeled), loaded.val.ids.tolist()) == (5, [11, 12])
    held_out = load_data(data | dict(val=None))
    assert sorted([*held_out.labeled.ids, *held_out.val.ids]) == [1, 2, 3, 4, 5]
    assert get_label_names(held_out.val) and set(get_label_names(held_out.labeled)) == {
        'cat',
        'dog',
    }
    assert 'scores will be rough' in str(held_out.problems[0])


def test_renamed_val_images_are_excluded_from_training(data, tmp_path):
    original = tmp_path / 'val' / f'{11:012}.jpg'
    labeled = shutil.copy(original, tmp_path / 'train' / f'{3:012}.jpg')
    unlabeled_copy = shutil.copy(original, tmp_path / 'photos' / 'renamed.jpg')
    data['unlabeled']['val'] = dict(path='val')
    loaded = load_data(data)
    assert (loaded.labeled.ids.tolist(), len(loaded.unlabeled)) == ([1, 2, 4, 5], 3)
    excluded = {problem.file for problem in loaded.problems if 'excluded from' in problem.message}
    assert excluded == {str(labeled), str(unlabeled_copy), *loaded.val.paths}
    assert loaded.val_index is None


def test_duplicate_check_is_deferred_for_large_unlabeled_set(data, tmp_path, monkeypatch):
    monkeypatch.setattr(load, 'MAX_EAGER_IMAGES', 3)
    unlabeled_copy = shutil.copy(
        tmp_path / 'val' / f'{11:012}.jpg', tmp_path / 'photos' / 'renamed.jpg'
    )
    loaded = load_data(data)
    assert list(filter(loaded.val_index.find_original, loaded.unlabeled.paths)) == [
        str(unlabeled_copy)
    ]


def test_neither_data_nor_evaluation_imports_torch():
    code = 'import sys, mmssod.data.load, mmssod.evaluation; print(*sys.modules)'
    modules = subprocess.check_output([sys.executable, '-c', code], text=True).split()
    assert 'numpy' in modules
    assert not {'torch', 'mmdet', 'mmengine'} & set(modules)
