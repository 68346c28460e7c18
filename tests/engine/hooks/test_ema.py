from copy import deepcopy

import pytest
import torch
from mmengine.hooks import Hook

from mmssod.apis.train import build_runner


class StateRecorderHook(Hook):
    def before_train(self, runner):
        self.initial_teacher, self.students = deepcopy(runner.model.teacher.state_dict()), []

    def after_step(self, runner):
        assert not any(module.training for module in runner.model.teacher.modules())
        assert runner.model.student.training
        assert all(
            p.grad is None and not p.requires_grad for p in runner.model.teacher.parameters()
        )
        self.students.append(deepcopy(runner.model.student.state_dict()))


def assert_teacher_matches_ema(runner, keep, warm_up, burn_in, update_count=1):
    runner.register_hook(recorder := StateRecorderHook())
    runner.fit()
    assert len(recorder.students) == runner.max_iters
    expected = recorder.initial_teacher
    for step, student in enumerate(recorder.students):
        if step < burn_in:
            expected = student
        elif keep < 1:
            decay = min(keep, update_count / (update_count + 1)) if warm_up else keep
            expected = {
                name: decay * expected[name] + (1 - decay) * value
                if value.is_floating_point()
                else value
                for name, value in student.items()
            }
            update_count += 1
    torch.testing.assert_close(runner.model.teacher.state_dict(), expected, rtol=1e-5, atol=1e-7)
    for name in ('backbone.bn1.running_mean', 'backbone.conv1.weight'):
        assert not torch.allclose(expected[name], student[name], rtol=1e-5, atol=1e-7)
    return recorder


@pytest.mark.parametrize(('keep', 'warm_up'), [(0.7, True), (0.9, False), (1, True)])
def test_ema_updates_once_per_optimizer_step(make_config, keep, warm_up):
    options = dict(optim_wrapper__accumulative_counts=2, train_dataloader__batch_size=2)
    ema = dict(keep=keep, warm_up=warm_up)
    cfg = make_config(default_hooks__ema=ema, train_cfg__val_interval=3, **options)
    assert_teacher_matches_ema(build_runner(cfg), keep, warm_up, burn_in=2)


def test_ema_starts_during_burn_in_with_early(make_config):
    cfg = make_config(default_hooks__ema=dict(keep=0.7, early=0.75), model__burn_in=4)
    assert_teacher_matches_ema(build_runner(cfg), 0.7, True, burn_in=1)


@pytest.mark.parametrize('keep', [0.99, 1])
def test_loaded_teacher_is_not_overwritten(make_config, finished_run, keep):
    options = dict(model__burn_in=0, default_hooks__ema__keep=keep, train_cfg__max_iters=2)
    runner = build_runner(make_config(load_from=str(finished_run / 'iter_6.pth'), **options))
    recorder = assert_teacher_matches_ema(runner, keep, True, burn_in=0, update_count=5)
    loaded = torch.load(finished_run / 'iter_6.pth')['state_dict']
    assert all(torch.equal(loaded[f'teacher.{k}'], v) for k, v in recorder.initial_teacher.items())


def test_shared_layer_is_averaged_once(make_config):
    runner = build_runner(make_config(default_hooks__ema__keep=0.5, train_cfg__max_iters=4))
    for detector in (runner.model.student, runner.model.teacher):
        detector.alias = detector.rpn_head
    assert_teacher_matches_ema(runner, 0.5, True, burn_in=2)
