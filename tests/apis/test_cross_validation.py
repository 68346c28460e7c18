import os
import signal
import subprocess
import sys

import pytest
import torch

from mmssod.apis.train import train_detector
from mmssod.cli import main
from mmssod.engine.hooks.logger import RunLoggerHook
from mmssod.engine.run_directory import RunDirectory
from tests.tiny import make_tiny_config


@pytest.fixture(scope='module')
def config(shapes, tmp_path_factory):
    cfg = make_tiny_config('soft_teacher', shapes, train_cfg__max_iters=4)
    cfg.data.split = dict(type='Percent', percent=50)
    file = tmp_path_factory.mktemp('config') / 'tiny.py'
    file.write_text(''.join(f'{key} = {value!r}\n' for key, value in cfg.to_dict().items()))
    return str(file)


def load_rpn_weights(directory):
    return torch.load(directory / 'iter_4.pth')['state_dict']['student.rpn_head.rpn_cls.weight']


def test_skips_finished_folds_and_resumes_others(config, shapes, tmp_path, monkeypatch, capsys):
    command = ['folds', config, '--folds', '1', '2', '--work-dir', str(tmp_path / 'm')]
    first, second = tmp_path / 'm' / 'fold_1', tmp_path / 'm' / 'fold_2'
    after_step = RunLoggerHook.after_step

    def interrupt(hook, runner):
        after_step(hook, runner)
        if runner.cfg.data.fold == 2 and runner.iter == 2:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(RunLoggerHook, 'after_step', interrupt)
        assert main(command) == 128 + signal.SIGTERM
    assert 'repeat the command' in capsys.readouterr().err
    modified_time = (first / 'metrics.json').stat().st_mtime_ns

    assert main([*command, '--cfg-options', 'model.terms.pseudo.weight=1']) == 1
    assert 'model.terms.pseudo.weight (4.0 against 1)' in capsys.readouterr().err

    assert main(command) == 0
    assert '| 2    | 1 2   |' in capsys.readouterr().out.splitlines()[-1]
    assert (first / 'metrics.json').stat().st_mtime_ns == modified_time
    assert [start['step'] for start in RunDirectory(second).read_history('start')] == [0, 3]

    standalone = make_tiny_config(
        'soft_teacher', shapes, tmp_path / 'standalone', train_cfg__max_iters=4
    )
    standalone.data.update(fold=2, split=dict(type='Percent', percent=50))
    train_detector(standalone)
    assert torch.equal(load_rpn_weights(second), load_rpn_weights(tmp_path / 'standalone'))
    assert not torch.equal(load_rpn_weights(second), load_rpn_weights(first))


def test_folds_with_two_processes(config, tmp_path):
    command = [sys.executable, '-m', 'mmssod', 'folds', config, '--folds', '1', '3', '--baseline']
    command += ['--processes', '2', '--work-dir', str(tmp_path), '--cfg-options', 'log_level=ERROR']
    environment = {**os.environ, 'OMP_NUM_THREADS': '1', 'CUDA_VISIBLE_DEVICES': ''}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count('| 2    | 1 3   |') == 1
    meta = torch.load(tmp_path / 'fold_3' / 'iter_4.pth')['meta']
    assert (meta['world_size'], meta['config']['log_level']) == (2, 'ERROR')
    assert list(meta['config']['model']['terms']) == ['labeled']


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (['--cfg-options', 'data.split=None'], 'the same images in every fold'),
        (['--cfg-options', 'data.fold=2'], '--folds sets data.fold'),
        (['--cfg-options', 'load_from=baseline/fold_1'], "one fold's labels"),
        (['--folds', '1', '-1'], 'data.fold must be'),
        (['--processes', '0'], '--processes must be'),
        (['--processes', '2', '--launcher', 'slurm'], 'remove --processes'),
    ],
)
def test_rejects_invalid_arguments_before_training(config, tmp_path, capsys, arguments, message):
    assert main(['folds', config, '--work-dir', str(tmp_path), *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
