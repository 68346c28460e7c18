import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO

from mmssod.cli import main
from mmssod.data.formats import read_labeled, read_unlabeled
from mmssod.data.load import load_data
from tests import synthetic_datasets

TRAIN_ANNOTATIONS = 'annotations/instances_train2017.json'


@pytest.fixture(scope='module')
def coco(tmp_path_factory):
    return synthetic_datasets.make_coco(tmp_path_factory.mktemp('coco'))


@pytest.fixture
def run_split(coco, tmp_path, monkeypatch):
    monkeypatch.chdir(coco)
    return lambda options: main(
        ['split', TRAIN_ANNOTATIONS, '-o', str(tmp_path / 'out'), *options.split()]
    )


def read_image_ids(tmp_path, name):
    return sorted(COCO(tmp_path / 'out' / f'instances_train2017.{name}.json').getImgIds())


def test_split_files_match_training_folds(run_split, coco, tmp_path):
    assert run_split('--percent 10 50 --folds 1 2') == 0
    assert len(list((tmp_path / 'out').iterdir())) == 8
    val = dict(path='annotations/instances_val2017.json')
    section = dict(root=coco, labeled=dict(path=TRAIN_ANNOTATIONS), val=val)
    computed = load_data(section | dict(fold=2, split=dict(type='Percent', percent=50)))
    stem = tmp_path / 'out' / 'instances_train2017.2@50'
    labeled = dict(path=f'{stem}.json', images='train2017')
    unlabeled = dict(path=f'{stem}-unlabeled.json', images='train2017')
    written = load_data(section | dict(labeled=labeled, unlabeled=dict(unlabeled=unlabeled)))
    for part in 'labeled', 'unlabeled':
        image_sets = (vars(getattr(data, part)) for data in (computed, written))
        np.testing.assert_equal(
            *(fields | dict(paths=list(fields['paths'])) for fields in image_sets)
        )
    assert json.loads(Path(unlabeled['path']).read_text())['annotations'] == []


def test_split_writes_published_35k_and_coco20cls(run_split, tmp_path):
    assert run_split('--percent 10 --published COCO_supervision.txt --folds 0') == 0
    assert read_image_ids(tmp_path, '0@10-published') == [1, 4, 18, 40]
    assert len(read_image_ids(tmp_path, '0@10-published-unlabeled')) == 36
    assert run_split('--coco-35k annotations/instances_val2014.json') == 0
    assert read_image_ids(tmp_path, '35k') == list(range(3, 43, 3))
    assert run_split('--holding coco20cls --output-format list') == 0
    image_list = read_unlabeled(tmp_path / 'out' / 'instances_train2017.coco20cls-unlabeled.txt')
    expected = [*range(1, 9), *range(13, 20), 38, 39]
    assert sorted(int(Path(path).stem) for path in image_list.paths) == expected


def test_split_tool_keeps_voc_difficult_flags(tmp_path):
    for index in range(4):
        synthetic_datasets.write_voc(tmp_path / 'voc', tmp_path / 'voc', index, ['cat'], ['cat'])
    tool = Path(__file__).parents[2] / 'tools' / 'split.py'
    command = [sys.executable, tool, 'voc', '--per-class', '3', '-o', 'out']
    environment = os.environ | dict(PYTHONPATH=str(tool.parents[1]))
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    images = read_labeled(tmp_path / 'out' / 'voc.1@3-per-class.json', tmp_path / 'voc').images
    assert images.difficult.tolist() == [False, True] * 3


def test_split_does_not_overwrite_files(run_split, tmp_path, capsys):
    existing = synthetic_datasets.write_text(
        tmp_path / 'out' / 'instances_train2017.2@10.json', 'existing'
    )
    assert run_split('--percent 10 --folds 1 2') == 1
    assert 'exists already' in capsys.readouterr().err
    assert (list(existing.parent.iterdir()), existing.read_text()) == ([existing], 'existing')


@pytest.mark.parametrize(
    'options, message',
    [
        ('--percent 150', '--percent must be a number above 0 and at most 100'),
        ('--percent 10 --folds -1', '--folds must be'),
        ('--percent 10 5 --folds 0 --published COCO_supervision.txt', 'no fold 0'),
        ('--per-class 1 --published COCO_supervision.txt', 'requires --percent'),
        ('--percent 10 --exif aplied', "Did you mean 'applied'"),
        ('--holding cats', "Did you mean 'cat'"),
        ('--holding cat --folds 2', 'remove --folds'),
        ('--coco-35k nowhere.json', 'nowhere.json'),
    ],
)
def test_split_rejects_invalid_arguments_without_writing(
    run_split, tmp_path, capsys, options, message
):
    assert run_split(options) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / 'out').exists()
