"""Tests of the launch scripts and the torchrun wrapper."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mmssod.engine.checkpoint.resume import format_config_source
from mmssod.engine.run_directory import RunDirectory
from tests.tiny import make_tiny_config

TOOLS = Path(__file__).resolve().parents[2] / 'tools'


@pytest.fixture
def capture_argv(tmp_path):
    """Return a function that runs a script and returns the arguments of `python` or `srun`."""
    for name in ('python', 'srun'):
        (tmp_path / name).write_text('#!/bin/sh\nprintf "%s\\n" "$@" $MASTER_PORT\n')
        (tmp_path / name).chmod(0o755)

    def run(script, *arguments, **variables):
        env = {'PATH': f'{tmp_path}:{os.environ["PATH"]}', **variables}
        command = ['bash', TOOLS / script, *arguments]
        return subprocess.check_output(command, env=env, text=True).splitlines()

    return run


def test_dist_scripts_read_openmmlab_environment_variables(capture_argv):
    variables = dict(NNODES='2', NODE_RANK='1', MASTER_ADDR='first', PORT='1234')
    assert capture_argv(
        'dist_test.sh', 'my config.py', 'a.pth', '4', '--models', 'both', **variables
    ) == [
        *('-m', 'mmssod.cli._torchrun', '--nnodes=2', '--node-rank=1', '--master-addr=first'),
        *('--master-port=1234', '--nproc-per-node=4', str(TOOLS / 'test.py'), 'my config.py'),
        *('a.pth', '--models', 'both', '--launcher', 'pytorch'),
    ]


def test_slurm_scripts_read_openmmlab_environment_variables(capture_argv):
    variables = dict(GPUS='16', SRUN_ARGS='--quotatype auto', PY_ARGS='--amp', PORT='1234')
    assert capture_argv(
        'slurm_train.sh', 'part', 'job', 'c.py', 'my run', '--resume', **variables
    ) == [
        *('--partition=part', '--job-name=job', '--gres=gpu:8', '--ntasks=16'),
        *('--ntasks-per-node=8', '--cpus-per-task=5', '--kill-on-bad-exit=1', '--quotatype'),
        *('auto', 'python', '-u', str(TOOLS / 'train.py'), 'c.py', '--work-dir', 'my run'),
        *('--resume', '--amp', '--launcher', 'slurm', '1234'),
    ]
    argv = capture_argv('slurm_test.sh', 'part', 'job', 'c.py', 'a.pth', GPUS='2')
    assert '--gres=gpu:2' in argv
    assert argv[-5:] == [str(TOOLS / 'test.py'), 'c.py', 'a.pth', '--launcher', 'slurm']


@pytest.mark.parametrize(
    'command_line', ['dist_train.sh c.py', 'dist_train.sh c.py --amp', 'slurm_test.sh']
)
def test_scripts_reject_invalid_arguments(capture_argv, command_line):
    with pytest.raises(subprocess.CalledProcessError) as error:
        capture_argv(*command_line.split())
    assert error.value.returncode == 2


def start_script(script, *arguments):
    env = dict(os.environ, PYTHON=sys.executable, OMP_NUM_THREADS='1')
    command = ['bash', TOOLS / script, *arguments]
    return subprocess.Popen(
        command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def test_dist_train_saves_on_sigterm_and_dist_test_evaluates(shapes, tmp_path):
    run_directory, config = RunDirectory(tmp_path / 'run'), tmp_path / 'tiny.py'
    options = dict(train_cfg__max_iters=10_000, default_hooks__logger__interval=3)
    config.write_text(
        format_config_source(
            make_tiny_config('combined', 'overridden_root', run_directory.path, **options)
        )
    )
    with start_script('dist_train.sh', config, '2', '--data-root', shapes) as training:
        deadline = time.monotonic() + 300
        while (
            training.poll() is None
            and time.monotonic() < deadline
            and not run_directory.read_history('train')
        ):
            time.sleep(0.1)
        training.terminate()
        output = training.communicate(timeout=120)[0]
    assert training.returncode == 128 + signal.SIGTERM, output
    assert 'continue it with --resume' in output and 'Traceback' not in output
    [step] = run_directory.list_checkpoint_steps()

    with start_script(
        'dist_test.sh', config, run_directory.path, '1', '--data-root', shapes
    ) as test_process:
        output = test_process.communicate(timeout=300)[0]
    assert test_process.returncode == 0, output
    assert json.loads((run_directory.path / 'test' / 'metrics.json').read_text())['step'] == step


def test_killed_rank_terminates_other_ranks(tmp_path):
    (tmp_path / 'rank.py').write_text(
        'import os, time\nif os.environ["RANK"] == "1": os.kill(os.getpid(), 9)\ntime.sleep(600)'
    )
    torchrun = [sys.executable, '-m', 'mmssod.cli._torchrun', '--standalone', '--nproc-per-node=2']
    command = [*torchrun, '--local-addr=127.0.0.1', tmp_path / 'rank.py']
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 137 and 'Traceback' not in result.stderr
    assert 'Rank 1 was killed by SIGKILL' in result.stderr


def test_port_in_use_is_reported_without_traceback(monkeypatch):
    with socket.create_server(('127.0.0.1', 0)) as server:
        monkeypatch.setenv('PORT', str(server.getsockname()[1]))
        with start_script('dist_train.sh', 'c.py', '1') as training:
            output = training.communicate(timeout=120)[0]
    assert training.returncode == 1 and 'Traceback' not in output
    assert 'check MASTER_ADDR and PORT' in output
