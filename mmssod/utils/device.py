"""Helpers for code paths that differ between a CPU and an accelerator."""

from collections.abc import Sequence

import torch
from torch import Tensor


def is_on_cpu(tensor: Tensor) -> bool:
    """Return whether `tensor` is on the CPU.

    Arithmetic dominates the cost there; on an accelerator, kernel launches and host
    synchronizations do.
    """
    return tensor.device.type == 'cpu'


def make_device_tensor(values: Sequence, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Create a tensor on the device of `like`, without the host synchronization of `new_tensor`.

    Args:
        values: Python numbers, optionally nested.
        like: provides the device, and the dtype if `dtype` is None.
        dtype: the dtype of the result.
    """
    return torch.tensor(values, dtype=dtype or like.dtype).to(like.device, non_blocking=True)
