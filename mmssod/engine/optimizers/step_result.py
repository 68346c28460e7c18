"""The outcome of an optimizer step, which is copied to the host asynchronously."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

# The layout of the copied numbers. The first five are `flags`, each the maximum over all ranks, and
# the first three of those mark a non-finite value. The metrics follow the buffers' flags.
LOSS, GRADIENT, BUFFER, SIGNAL, SKIPPED_IMAGES, LOSS_SCALE, FIRST_BUFFER_FLAG = range(7)


class StepResult:
    """Metrics and status of one optimizer step. Reading a property waits for the step to finish.

    Args:
        values: the losses and statistics, each a scalar or a vector.
        flags: (5,) float32; see `LOSS`.
        loss_scale: the scalar factor of the loss, which is 1 unless the dtype is float16.
        buffer_flags: names of buffers, and a mask of those that are non-finite on this rank.
        image_paths: this rank's images.
        is_deferred: whether the step was applied or skipped without the host reading `flags`.

    Attributes:
        skip_flag: a float32 scalar on the device, 1 if the step is skipped and else 0.
        value_names: the keys of `values`, which are known without waiting.
    """

    def __init__(
        self,
        values: Mapping[str, Tensor],
        flags: Tensor,
        loss_scale: Tensor,
        buffer_flags: tuple[Sequence[str], Tensor],
        image_paths: list[str],
        is_deferred: bool,
    ) -> None:
        self.image_paths, self.is_deferred = image_paths, is_deferred
        self.skip_flag = flags[:SIGNAL].amax()
        self._buffer_names, buffer_mask = buffer_flags
        self._value_sizes = {
            name: value.numel() if value.ndim else None for name, value in values.items()
        }
        self.value_names = list(values)
        parts = flags, loss_scale, buffer_mask, *values.values()
        packed = torch.cat([part.detach().float().flatten() for part in parts])
        self._packed = packed.to('cpu', non_blocking=packed.is_cuda)
        self._copy_event = torch.cuda.current_stream().record_event() if packed.is_cuda else None

    @cached_property
    def _host_values(self) -> list[float]:
        if self._copy_event is not None:
            self._copy_event.synchronize()
        host_values = self._packed.tolist()
        del self._packed  # Hooks keep results, and allocating new pinned memory is slow.
        return host_values

    @cached_property
    def values(self) -> dict[str, Any]:
        """The losses and statistics, each a float or a list of floats."""
        host_values = iter(self._host_values[FIRST_BUFFER_FLAG + len(self._buffer_names) :])
        return {
            name: next(host_values) if size is None else [next(host_values) for _ in range(size)]
            for name, size in self._value_sizes.items()
        }

    @property
    def is_applied(self) -> bool:
        return not any(self._host_values[:SIGNAL])

    @property
    def is_overflow(self) -> bool:
        """Whether it was skipped only because the float16 loss scale is still calibrating."""
        host_values, loss_scale = self._host_values, self._host_values[LOSS_SCALE]
        return (
            bool(host_values[GRADIENT])
            and not (host_values[LOSS] or host_values[BUFFER])
            and loss_scale > 1
        )

    @property
    def signal(self) -> int:
        """A signal that any rank has received, or 0."""
        return int(self._host_values[SIGNAL])

    @property
    def has_skipped_images(self) -> bool:
        """Whether any rank could not read an image."""
        return bool(self._host_values[SKIPPED_IMAGES])

    @property
    def non_finite_buffers(self) -> list[str]:
        """The names of this rank's buffers that were non-finite before the rollback."""
        flags = self._host_values[FIRST_BUFFER_FLAG:]
        return [name for name, flag in zip(self._buffer_names, flags) if flag]

    def get_non_finite_losses(self) -> list[str]:
        """Return the names of this rank's non-finite losses."""
        losses = (key for key in self.values if key.startswith('loss/'))
        return [key.removeprefix('loss/') for key in losses if not math.isfinite(self.values[key])]
