"""Converting termination signals to exceptions."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from signal import SIGHUP, SIGTERM
from types import FrameType


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Raise `SystemExit` on SIGTERM and SIGHUP, so that `finally` and `with` blocks run.

    A signal that is ignored, as under `nohup`, or already handled keeps its disposition.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    handled_signals = [
        n for n in (SIGTERM, SIGHUP) if is_main_thread and signal.getsignal(n) == signal.SIG_DFL
    ]

    def handle_signal(received_signal: int, frame: FrameType | None) -> None:
        for signal_number in handled_signals:  # A repeated signal must not interrupt the cleanup.
            signal.signal(signal_number, signal.SIG_IGN)
        sys.exit(128 + received_signal)

    try:
        for signal_number in handled_signals:
            signal.signal(signal_number, handle_signal)
        yield
    finally:
        for signal_number in handled_signals:
            signal.signal(signal_number, signal.SIG_DFL)
