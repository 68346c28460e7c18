"""Time and memory measurement. Importing this module does not import PyTorch."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self


def get_synchronized_time() -> float:
    """Return `time.perf_counter()` after all queued CUDA kernels have finished."""
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Timer:
    """A reusable context manager that appends each block's duration, in seconds, to `durations`.

    Args:
        clock: `time.perf_counter` for wall time, `time.process_time` for CPU time, or
            `get_synchronized_time` for wall time that includes GPU work.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self.durations: list[float] = []

    def __enter__(self) -> Self:
        self._start_time = self.clock()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.durations.append(self.clock() - self._start_time)

    @property
    def total_seconds(self) -> float:
        return sum(self.durations)


def read_memory_mb(field: str, file_name: str = 'status', pid: int | str = 'self') -> float:
    """Return a field of Linux's `/proc/PID/FILE_NAME`, such as `VmHWM` (peak RSS), in MiB."""
    text = Path(f'/proc/{pid}/{file_name}').read_text()
    return int(re.findall(rf'{field}:\s+(\d+)', text)[0]) / 1024
