"""Stop mmengine's `Runner` from changing the process-wide multiprocessing start method.

Python 3.14 defaults to forkserver. mmengine would override that for the whole process and print a
warning; `mmssod.datasets.loader` sets the start method on each `DataLoader` instead.
"""

from contextlib import AbstractContextManager
from unittest.mock import patch

import cv2
from mmengine.runner import runner


def _set_opencv_threads(
    mp_start_method: str = 'fork', opencv_num_threads: int = 0, distributed: bool = False
) -> None:
    """Replaces mmengine's `set_multi_processing`, and has its signature."""
    cv2.setNumThreads(opencv_num_threads)


def preserve_start_method() -> AbstractContextManager:
    """Patch `Runner` within the block only: mmengine's own loaders rely on the global setting."""
    return patch.object(runner, 'set_multi_processing', _set_opencv_threads)
