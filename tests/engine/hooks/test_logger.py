import io
import sys
from unittest.mock import MagicMock

import pytest
import torch

from mmssod.apis.train import train_detector
from mmssod.engine.run_directory import RunDirectory
from mmssod.errors import UserError

OPTIONS = dict(default_hooks__logger__interval=2, default_hooks__logger__image_interval=2)


def train_with_backend(make_config, backend):
    cfg = make_config('soft_teacher', visualizer__vis_backends=[dict(type=backend)], **OPTIONS)
    train_detector(cfg)
    directory = RunDirectory(cfg.work_dir)
    losses = {record['step']: record['loss'] for record in directory.read_history('train')}
    return directory, losses


def test_tensorboard_receives_losses_scores_and_images(make_config):
    events = pytest.importorskip('tensorboard.backend.event_processing.event_accumulator')
    directory, losses = train_with_backend(make_config, 'TensorboardVisBackend')
    (path,) = directory.path.rglob('events.out.*')
    log = events.EventAccumulator(str(path)).Reload()
    assert {event.step: event.value for event in log.Scalars('loss')} == pytest.approx(losses)
    assert [event.step for event in log.Scalars('teacher/AP')] == [6]
    assert [event.step for event in log.Images('pseudo_labels_cls')] == [4, 6]


def test_wandb_records_include_step(make_config, monkeypatch):
    monkeypatch.setitem(sys.modules, 'wandb', wandb := MagicMock())
    _, losses = train_with_backend(make_config, 'WandbVisBackend')
    records = [call.args[0] for call in wandb.log.call_args_list]
    assert {record['iter']: record['loss'] for record in records if 'loss' in record} == losses
    assert [record['iter'] for record in records if 'teacher/AP' in record] == [6]
    assert [record['iter'] for record in records if 'pseudo_labels_reg' in record] == [4, 6]
    wandb.define_metric.assert_called_once_with('*', step_metric='iter')
    wandb.run.log_code.assert_not_called()


def test_mlflow_receives_one_image_file_per_step(make_config, monkeypatch):
    monkeypatch.setitem(sys.modules, 'mlflow', mlflow := MagicMock())
    monkeypatch.delenv('MLFLOW_TRACKING_URI', raising=False)
    directory, losses = train_with_backend(make_config, 'MLflowVisBackend')
    mlflow.set_tracking_uri.assert_called_once_with(f'sqlite:///{directory.path}/mlflow.db')
    records = [call.args for call in mlflow.log_metrics.call_args_list]
    assert {step: values['loss'] for values, step in records if 'loss' in values} == losses
    names = [call.args[1] for call in mlflow.log_image.call_args_list]
    assert {'pseudo_labels_cls/0000004.png', 'pseudo_labels_cls/0000006.png'} <= set(names)
    mlflow.end_run.assert_called_once()


def test_missing_package_is_reported_before_the_first_step(make_config, monkeypatch):
    monkeypatch.setitem(sys.modules, 'wandb', None)
    with pytest.raises(UserError, match='pip install wandb'):
        train_with_backend(make_config, 'WandbVisBackend')


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_progress_bar_and_images_do_not_change_the_result(make_config, monkeypatch):
    weights = []
    for image_interval, stream in enumerate([io.StringIO(), Terminal()]):
        monkeypatch.setattr(sys, 'stderr', stream)
        cfg = make_config(
            'recommended',
            f'run{image_interval}',
            default_hooks__logger__image_interval=image_interval,
        )
        train_detector(cfg)
        weights.append(torch.load(f'{cfg.work_dir}/iter_6.pth')['state_dict'])
        assert ('6/6 [' in stream.getvalue()) == stream.isatty()
    torch.testing.assert_close(*weights, rtol=0, atol=0)
