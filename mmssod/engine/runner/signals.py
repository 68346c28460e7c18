"""Signal handling: saving a training run before exit."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from signal import SIGHUP
from types import FrameType

from mmssod.datasets.loader import STOP_SIGNALS
from mmssod.errors import Interrupted


class StopRequest:
    """Records a stop signal, so that the training loop can save before it exits."""

    def __init__(self) -> None:
        self._received_signal = 0
        # torchrun's ranks have sessions of their own, and would outlive a SIGKILL to it.
        self._launcher_pid = os.getppid() if 'TORCHELASTIC_RUN_ID' in os.environ else None

    @property
    def signal(self) -> int:
        """The number of the received signal, or 0."""
        is_orphan = self._launcher_pid not in (None, os.getppid())
        return self._received_signal or (SIGHUP if is_orphan else 0)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        self._received_signal = signal_number

    @contextmanager
    def install_handlers(self) -> Iterator[None]:
        is_main_thread = threading.current_thread() is threading.main_thread()
        previous_handlers = {
            signal_number: signal.signal(signal_number, self._handle_signal)
            for signal_number in STOP_SIGNALS
            if is_main_thread
        }
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    def make_interrupted_error(
        self, checkpoint_path: object, signal_number: int | None = None
    ) -> Interrupted:
        signal_number = signal_number or self.signal
        return Interrupted(
            f'Stopped by {signal.Signals(signal_number).name}. The run is saved in '
            f'{checkpoint_path}: continue it with --resume added to the same command.',
            128 + signal_number,
        )
