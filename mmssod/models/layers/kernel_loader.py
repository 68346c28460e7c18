"""Loads the Triton kernels on the devices that can run them."""

import logging
from functools import cache
from types import ModuleType

import torch
from mmengine.logging import print_log


@cache
def get_kernels(device: torch.device) -> ModuleType | None:
    """Return the module `triton_kernels`, or None if `device` needs the portable code."""
    if device.type != 'cuda':
        return None
    try:
        from mmssod.models.layers import triton_kernels

        # Triton builds its launcher on first use, with a C compiler that many containers lack.
        boxes = torch.zeros(1, 1, 4, device=device)
        triton_kernels.compute_nms_mask(boxes, boxes[..., 0], 0.5, 1)
    except Exception as error:
        message = (
            f'Triton cannot run on {device} ({error!r}), so RoIAlign and NMS use slower code. '
            "It needs the package triton, a C compiler and Python's headers."
        )
        print_log(message, 'current', logging.WARNING)
        return None
    return triton_kernels
