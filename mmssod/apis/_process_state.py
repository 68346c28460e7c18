"""Restoring the process-wide state that training changes, for callers that share the process."""

import logging
import random
import resource
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import cv2
import numpy as np
import torch
from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import DefaultScope
from mmengine.utils import ManagerMixin
from mmengine.visualization import Visualizer
from torch.backends import cudnn


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """Restore the random generators, thread counts, back-end flags, limits and mmengine's globals.

    mmengine's `Runner` sets all of these. Signal handlers are restored by the training loop.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        stack.callback(setattr, cudnn, 'benchmark', cudnn.benchmark)
        stack.callback(setattr, cudnn, 'deterministic', cudnn.deterministic)
        stack.callback(_set_determinism, *_get_determinism())
        limit = resource.RLIMIT_NOFILE
        stack.callback(resource.setrlimit, limit, resource.getrlimit(limit))
        stack.callback(sys.path.__setitem__, slice(None), sys.path.copy())
        for manager in (MMLogger, MessageHub, DefaultScope, Visualizer):
            stack.callback(_remove_new_instances, manager, set(manager._instance_dict))
        yield


def _get_determinism() -> tuple[bool, bool]:
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )


def _set_determinism(is_enabled: bool, warn_only: bool) -> None:
    if _get_determinism() != (is_enabled, warn_only):  # The setter imports the compiler.
        torch.use_deterministic_algorithms(is_enabled, warn_only=warn_only)


def _remove_new_instances(manager: type[ManagerMixin], previous_names: set[str]) -> None:
    """Close and unregister instances, since mmengine treats the newest one as the current one."""
    for name in manager._instance_dict.keys() - previous_names:
        instance = manager._instance_dict.pop(name)
        if isinstance(instance, logging.Logger):
            for handler in instance.handlers:
                handler.close()
        elif isinstance(instance, Visualizer):
            instance.close()
