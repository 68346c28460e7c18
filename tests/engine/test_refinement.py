import pytest
import torch

import mmssod
from mmssod.apis.train import train_detector
from mmssod.engine.run_directory import RunDirectory
from mmssod.errors import UserError
from mmssod.models.refiners import calibration
from tests.engine.subprocesses import (
    assert_nested_equal,
    load_checkpoint_state,
    make_fault_hooks,
    run_ranks,
    run_single_process,
)
from tests.tiny_refiners import ConnectedComponentRefiner, save_tiny_networks

COMPONENTS = dict(components=dict(type='ConnectedComponentRefiner'))


@pytest.fixture
def make_config(make_config, tmp_path):
    def make_refinement_config(name='run', method='recommended', refiners=COMPONENTS, **options):
        return make_config(
            method,
            name,
            model__refiners=refiners,
            refinement=dict(interval=3, cache_dir=str(tmp_path / 'cache')),
            custom_imports=dict(imports=['tests.tiny_refiners']),
            **options,
        )

    return make_refinement_config


@pytest.mark.parametrize('method', ['recommended', 'combined'])
def test_training_uses_refined_boxes_and_encodes_each_image_once(make_config, tmp_path, method):
    ConnectedComponentRefiner.encode_count = 0
    train_detector(make_config(method=method))
    assert ConnectedComponentRefiner.encode_count == 6 + 10
    run = RunDirectory(tmp_path / 'run')
    assert [record['step'] for record in run.read_history('refiner')] == [3, 6]
    table = load_checkpoint_state(tmp_path / 'run')['refinement']['table']
    assert len(table['indices']) == 2 and torch.all(table['rows'][:, 4] == 0.95)
    assert (
        run.read_history('train')[-1]['kept/cls.' + ('presence', 'score')[method == 'combined']] > 0
    )


def test_resuming_inside_a_round_is_bit_identical_without_the_cache(make_config, tmp_path):
    assert run_single_process(make_config('uninterrupted')).status == 0
    assert (
        run_single_process(make_config(custom_hooks=make_fault_hooks('SIGTERM', 2))).status == 143
    )
    cfg = make_config()
    cfg.refinement.cache_dir = str(tmp_path / 'empty')
    assert run_single_process(cfg, '--resume').status == 0
    assert_nested_equal(
        load_checkpoint_state(tmp_path / 'run'), load_checkpoint_state(tmp_path / 'uninterrupted')
    )


def test_resume_can_remove_and_add_refiners(make_config, tmp_path):
    train_detector(make_config(train_cfg__max_iters=3))
    train_detector(make_config(refiners=None, train_cfg__max_iters=4, resume=True))
    assert load_checkpoint_state(tmp_path / 'run', 4)['refinement'] is None
    train_detector(make_config(resume=True))
    assert load_checkpoint_state(tmp_path / 'run')['refinement']['end_step'] == 6


def test_round_is_sharded_over_two_ranks(make_config, tmp_path):
    assert [result.status for result in run_ranks(make_config())] == [0, 0]
    assert len(load_checkpoint_state(tmp_path / 'run')['refinement']['table']['indices']) == 4


def test_disabled_refiners_leave_training_unchanged(make_config, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, 'MIN_DISAGREEMENT_RATIO', torch.inf)
    train_detector(make_config())
    train_detector(make_config('plain', refiners=None))
    actual, expected = (
        load_checkpoint_state(tmp_path / name)['state_dict'] for name in ('run', 'plain')
    )
    assert not actual.pop('refiners.components.enabled_classes').any()
    assert_nested_equal(actual, expected)


def test_pretrained_refiners_train_and_refine_predictions(
    make_config, tmp_path, shapes, monkeypatch
):
    monkeypatch.setattr(calibration, 'MIN_DISAGREEMENT_RATIO', 0)
    monkeypatch.setattr(calibration, 'MAX_ERROR', 1)
    train_detector(make_config(refiners=save_tiny_networks(tmp_path)))
    image = shapes / 'val' / '0000.jpg'
    unrefined, refined = (
        mmssod.load(tmp_path / 'run', refine=flag)(image, 0) for flag in (False, True)
    )
    assert len(refined) and refined.scores.tolist() != unrefined.scores.tolist()
    assert refined.boxes.min() >= 0 and 1 < refined.boxes.max() <= 128


def test_missing_refiner_checkpoint_fails_before_burn_in(make_config, tmp_path):
    refiners = dict(sam=dict(type='SamRefiner', checkpoint=str(tmp_path / 'absent')))
    with pytest.raises(UserError, match=r'model\.refiners=None'):
        train_detector(make_config(refiners=refiners))
    assert not RunDirectory(tmp_path / 'run').read_history()
