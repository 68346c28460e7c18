"""Command dispatch and time measurement."""

import pkgutil

import pytest

from benchmarks import commands
from benchmarks.__main__ import COMMANDS, main
from benchmarks.profiling import Timer


def test_every_command_module_is_listed():
    modules = {module.name for module in pkgutil.iter_modules(commands.__path__)}
    assert modules == {command.replace('-', '_') for command in COMMANDS}


@pytest.mark.parametrize('command', COMMANDS)
def test_command_prints_its_usage(command, capsys, monkeypatch):
    monkeypatch.setenv('THP_MEM_ALLOC_ENABLE', '0')  # Otherwise one command sets it on import.
    with pytest.raises(SystemExit, match='0'):
        main([command, '--help'])
    assert f'python -m benchmarks {command}' in capsys.readouterr().out


def test_timer_records_each_block():
    timer = Timer(iter([0, 2, 10, 13]).__next__)
    for _ in range(2):
        with timer:
            pass
    assert (timer.durations, timer.total_seconds) == ([2, 3], 5)
