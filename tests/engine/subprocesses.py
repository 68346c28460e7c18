"""Run CLI commands in subprocesses, forked from a server that has preloaded the imports."""

import multiprocessing
import os
import signal
import socket
import sys
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import pytest
import torch

import tests.engine.faults  # noqa: F401
from mmssod.apis.train import train_detector
from mmssod.cli import main
from mmssod.compat.weights import read_weights
from mmssod.engine.checkpoint.resume import format_config_source
from mmssod.errors import Interrupted

CONTEXT = multiprocessing.get_context('forkserver')
CONTEXT.set_forkserver_preload(
    ['mmssod.apis.train', 'mmssod.config.load', 'torch._dynamo', __name__]
)
TIMEOUT_SECONDS = 300


class ProcessResult(NamedTuple):
    status: int
    output: str


def _run_command(argv, env, log):
    os.setsid()
    os.environ.update(env)
    with open(log, 'w') as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    torch.set_num_threads(1)
    sys.exit(main(argv))


def write_config(cfg):
    """Write `cfg` next to its work directory, and return the file path."""
    path = Path(cfg.work_dir).parent / f'config_{uuid4().hex}.py'
    path.write_text(format_config_source(cfg))
    return str(path)


def find_free_port():
    with socket.create_server(('127.0.0.1', 0)) as server:
        return str(server.getsockname()[1])


def run_commands(commands):
    """Run (argv, environment) pairs concurrently, and return their results."""
    logs = [Path(argv[1]).with_suffix(f'.{n}.log') for n, (argv, _) in enumerate(commands)]
    processes = [
        CONTEXT.Process(target=_run_command, args=(*c, log)) for c, log in zip(commands, logs)
    ]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(TIMEOUT_SECONDS)
            assert process.exitcode is not None, f'no exit within {TIMEOUT_SECONDS} seconds'
    finally:
        for process in processes:
            process.kill()
    return [
        ProcessResult(process.exitcode, log.read_text()) for process, log in zip(processes, logs)
    ]


def run_ranks(cfg, *arguments, ranks=2, command='train'):
    rendezvous_env = dict(
        WORLD_SIZE=str(ranks), MASTER_ADDR='127.0.0.1', MASTER_PORT=find_free_port()
    )
    argv = [command, write_config(cfg), *map(str, arguments), '--launcher', 'pytorch']
    return run_commands([(argv, dict(rendezvous_env, RANK=str(rank))) for rank in range(ranks)])


def run_single_process(cfg, *arguments):
    return run_commands([(['train', write_config(cfg), *arguments], {})])[0]


def make_fault_hooks(action, step, **options):
    return [dict(type='FaultInjectionHook', action=action, step=step, **options)]


def train_until_sigterm(cfg, step, **options):
    """Train in this process, send SIGTERM during `step`, and assert that training stops."""
    cfg.custom_hooks = make_fault_hooks('SIGTERM', step, **options)
    with pytest.raises(Interrupted, match='continue it with --resume') as raised:
        train_detector(cfg)
    assert raised.value.status == 128 + signal.SIGTERM


def load_checkpoint_state(work_dir, step=6):
    """Load the checkpoint of `step` without its metadata."""
    content = read_weights(Path(work_dir, f'iter_{step}.pth'))
    return {key: value for key, value in content.items() if key != 'meta'}


def assert_nested_equal(actual, expected, key_path=''):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), key_path
        for key in expected:
            assert_nested_equal(actual[key], expected[key], f'{key_path}/{key}')
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), key_path
        for index, pair in enumerate(zip(actual, expected)):
            assert_nested_equal(*pair, f'{key_path}/{index}')
    elif isinstance(expected, torch.Tensor):
        assert torch.equal(actual, expected), key_path
    else:
        assert actual == expected, key_path


def read_log(work_dir):
    return ''.join(path.read_text() for path in sorted(Path(work_dir).glob('*/*.log')))
