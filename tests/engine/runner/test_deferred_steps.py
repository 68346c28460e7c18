"""The accelerator's code path, on which the host learns the status of a step one step later."""

import pytest
import torch
from mmengine.hooks import Hook

from mmssod.apis.train import build_runner, train_detector
from mmssod.engine.run_directory import RunDirectory
from mmssod.errors import Interrupted, UserError
from mmssod.utils import device
from tests.engine.subprocesses import assert_nested_equal, load_checkpoint_state

OPTIMIZERS = dict(SGD=dict(momentum=0.9), AdamW={})


@pytest.fixture(autouse=True)
def accelerator_code_path(monkeypatch):
    monkeypatch.setattr(device, 'is_on_cpu', lambda tensor: False)


def make_fault_options(steps, kind='loss'):
    return dict(model__terms__non_finite=dict(type='NonFiniteLossTerm', steps=steps, kind=kind))


@pytest.mark.parametrize(
    ('kind', 'optimizer', 'source'),
    [('loss', 'SGD', 'loss'), ('gradient', 'AdamW', 'gradient'), ('buffer', 'AdamW', 'terms.')],
)
def test_non_finite_step_is_skipped_on_the_device(make_config, tmp_path, kind, optimizer, source):
    cfg = make_config('recommended', train_cfg__max_iters=4, **make_fault_options([3], kind))
    cfg.default_hooks.checkpoint.interval = 3
    cfg.optim_wrapper.update(clip_grad=dict(max_norm=1))
    cfg.optim_wrapper.optimizer = dict(type=optimizer, lr=1e-3, **OPTIMIZERS[optimizer])
    runner = build_runner(cfg)
    runner.fit()
    assert runner.train_loop.last_result.is_deferred
    before, skipped = (load_checkpoint_state(tmp_path / 'run', step) for step in (3, 4))
    assert_nested_equal(skipped['state_dict'], before['state_dict'])
    assert_nested_equal(skipped['optimizer']['state'], before['optimizer']['state'])
    assert before['state_dict']['terms.non_finite.memory'] == 3
    [warning] = RunDirectory(tmp_path / 'run').read_history('warning')
    assert f'Step 4 is skipped: a non-finite {source}' in warning['message']


def test_repeated_non_finite_steps_abort_training(make_config):
    with pytest.raises(UserError, match='stopped at step 4'):
        train_detector(make_config(**make_fault_options([1, 2, 3])))


def test_teacher_is_ema_of_student_and_hooks_receive_loss(make_config):
    students, losses = [], []

    class RecorderHook(Hook):
        def after_train_iter(self, runner, batch_idx, data_batch, outputs):
            students.append(runner.model.student.rpn_head.rpn_cls.weight.detach().clone())
            losses.append(outputs['loss'])

    runner = build_runner(make_config(default_hooks__ema__keep=0.7))
    runner.register_hook(RecorderHook())
    runner.fit()
    expected = students[1]  # the end of burn-in
    for decay, student in zip((1 / 2, 2 / 3, 0.7, 0.7), students[2:], strict=True):
        expected = decay * expected + (1 - decay) * student
    teacher = runner.model.teacher.rpn_head.rpn_cls.weight
    torch.testing.assert_close(teacher, expected, rtol=1e-5, atol=1e-8)
    assert runner.model.teacher_age == 5 and all(loss > 0 for loss in losses)


@pytest.mark.skipif(torch.cuda.is_available(), reason='GPU kernels are nondeterministic')
def test_signal_stops_one_step_later_and_resume_is_exact(make_config, tmp_path):
    fault = dict(type='FaultInjectionHook', action='SIGTERM', step=2)
    with pytest.raises(Interrupted, match=r'iter_4\.pth'):
        train_detector(make_config('soft_teacher', custom_hooks=[fault]))
    train_detector(make_config('soft_teacher', resume=True))
    train_detector(make_config('soft_teacher', name='reference'))
    assert_nested_equal(*(load_checkpoint_state(tmp_path / name) for name in ('run', 'reference')))
