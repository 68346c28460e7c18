import os
import signal

from mmssod.engine.runner.signals import StopRequest


def test_parent_exit_stops_torchrun_rank_but_not_single_process(monkeypatch):
    single_process = StopRequest()
    monkeypatch.setenv('TORCHELASTIC_RUN_ID', 'a')
    rank = StopRequest()
    assert rank.signal == 0
    monkeypatch.setattr(os, 'getppid', lambda: -1)
    assert (rank.signal, single_process.signal) == (signal.SIGHUP, 0)
