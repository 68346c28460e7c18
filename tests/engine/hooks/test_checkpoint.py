import pytest

from mmssod.apis.train import train_detector
from mmssod.engine.run_directory import RunDirectory, resolve_checkpoint_path
from mmssod.engine.validation import Validator


@pytest.fixture
def decreasing_ap(monkeypatch):
    score, ap_values = Validator.evaluate, iter([0.5, 0.2, 0.1])

    def score_with_decreasing_ap(self, *args):
        metrics = score(self, *args)
        metrics['AP'] = metrics['all'][0]['AP'] = next(ap_values)
        return metrics

    monkeypatch.setattr(Validator, 'evaluate', score_with_decreasing_ap)


def test_latest_and_best_checkpoints_are_kept(make_config, tmp_path, decreasing_ap):
    train_detector(make_config(default_hooks__checkpoint__interval=1, train_cfg__val_interval=2))
    assert RunDirectory(tmp_path / 'run').list_checkpoint_steps() == [2, 5, 6]
    assert resolve_checkpoint_path(tmp_path / 'run').name == 'iter_2.pth'


def test_early_stopping_saves_and_validates_once(make_config, tmp_path, decreasing_ap):
    hook = dict(type='EarlyStoppingHook', monitor='teacher/AP', rule='greater', patience=1)
    metrics = train_detector(make_config(custom_hooks=[hook], train_cfg__val_interval=2))
    assert (metrics['step'], metrics['AP']) == (4, 0.2)
    assert (tmp_path / 'run' / 'metrics.json').exists()
