import shutil

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

import mmssod
from mmssod.apis.train import train_detector
from mmssod.config.baseline import convert_to_baseline
from mmssod.data.images import read_image
from mmssod.data.load import load_data
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.checkpoint.split_record import RunSplit
from mmssod.engine.labeler import MIN_SCORE, PseudoLabeler
from mmssod.engine.run_directory import RunDirectory
from mmssod.errors import UserError
from mmssod.models.refiners.table import RefinedBoxTable
from tests.engine.subprocesses import (
    assert_nested_equal,
    load_checkpoint_state,
    make_fault_hooks,
    run_single_process,
)
from tests.tiny_refiners import make_instances

CPU = torch.device('cpu')


@pytest.fixture
def make_config(make_config, tmp_path, finished_run):
    def make_labeler_config(name='run', checkpoint=finished_run, **options):
        return make_config(
            'recommended',
            name,
            model__burn_in=0,
            model__pseudo_labeler=dict(checkpoint=str(checkpoint)),
            model__filters__cls__presence__floor=MIN_SCORE,
            refinement=dict(interval=3, cache_dir=str(tmp_path / 'cache')),
            **options,
        )

    return make_labeler_config


def test_pseudo_boxes_are_the_labelers_predictions(make_config, tmp_path, finished_run):
    cfg = make_config(screening=None)
    train_detector(cfg)
    state = load_checkpoint_state(tmp_path / 'run')
    table = RefinedBoxTable.from_state_dicts(state['refinement']['table'])
    assert table.classes.all() and len(table.rows) >= 5
    labeler, paths = mmssod.load(finished_run), load_data(cfg.data).unlabeled.paths
    for index, rows in table.rows.items():
        prediction = labeler(paths[index], min_score=MIN_SCORE)
        ious = box_iou(rows[:, :4], torch.tensor(prediction.boxes).float())
        ious *= rows[:, 5:] == torch.tensor(prediction.labels)
        assert ious.amax(1).min() > 0.98  # Each row is a prediction.
        assert ious.amax(0).min() > 0.49  # Only NMS removes a prediction.
    assert RunDirectory(tmp_path / 'run').read_history('train')[-1]['kept/cls.presence'] > 0
    assert not any('labeler' in key for key in state['state_dict'])


def test_second_run_reads_the_boxes_from_the_cache(make_config, monkeypatch):
    train_detector(make_config())
    monkeypatch.setattr(PseudoLabeler, 'encode', lambda *_: pytest.fail('cache miss'))
    assert train_detector(make_config('second'))['step'] == 6


def test_classes_are_matched_by_name(finished_run, shapes):
    detector = mmssod.load(finished_run)
    classes = ['unknown', *(name.upper() for name in reversed(detector.classes))]
    labeler = PseudoLabeler(dict(checkpoint=finished_run), classes, CPU)
    image = read_image(str(shapes / 'val' / '0000.jpg'))
    features = {name: value.float() for name, value in labeler.encode(image).items()}
    teacher_boxes = make_instances([[0, 0, 1, 1], [0, 0, 1, 1]], [0, 1], [0.999, 0.998])
    result = labeler.refine(features, teacher_boxes)
    prediction = detector(image, min_score=MIN_SCORE)
    assert [classes[label] for label in result.labels[:2]] == [
        'unknown',
        prediction.names[0].upper(),
    ]
    np.testing.assert_allclose(result.scores[:2], [0.999, prediction.scores[0]], rtol=1e-5)


def test_resuming_is_bit_identical_without_the_cache(make_config, tmp_path):
    assert run_single_process(make_config('uninterrupted')).status == 0
    faults = make_fault_hooks('SIGTERM', 1)
    assert run_single_process(make_config(custom_hooks=faults)).status == 143
    shutil.rmtree(tmp_path / 'cache')
    assert run_single_process(make_config(), '--resume').status == 0
    assert_nested_equal(
        load_checkpoint_state(tmp_path / 'run'), load_checkpoint_state(tmp_path / 'uninterrupted')
    )


def test_validation_images_that_trained_the_labeler_are_reported(make_config, tmp_path):
    cfg = make_config()
    cfg.data.labeled, cfg.data.val = cfg.data.val, cfg.data.labeled
    assert train_detector(cfg)['trained_on_images'] == 6
    warnings = RunDirectory(tmp_path / 'run').read_history('warning')
    assert any('was trained on 6 of the 6' in record['message'] for record in warnings)
    checkpoint = Checkpoint.read(tmp_path / 'run' / 'iter_6.pth')
    assert RunSplit(load_data(cfg.data), cfg.data, checkpoint).is_leaked.all()


def test_baseline_has_no_labeler(make_config):
    convert_to_baseline(cfg := make_config())
    assert 'pseudo_labeler' not in cfg.model


@pytest.mark.parametrize(
    ('cfg', 'message'),
    [
        ('run', 'must be dict'),
        (dict(checkpoint='absent'), 'cannot be loaded.*absent'),
        (dict(checkpoint='run', scale=1), 'scale'),
    ],
)
def test_invalid_labeler_config_is_rejected(cfg, message):
    with pytest.raises(UserError, match=message):
        PseudoLabeler(cfg, ['disc'], CPU)


def test_labeler_without_a_shared_class_is_rejected(finished_run):
    with pytest.raises(UserError, match="none of the data's classes"):
        PseudoLabeler(dict(checkpoint=finished_run), ['cat'], CPU)
