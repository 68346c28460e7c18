"""The config key `compile`: a compiled backbone and neck for training steps."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.models import BaseDetector
from torch import Tensor

from mmssod.errors import UserError
from mmssod.utils.validation import validate_choice, validate_integer, validate_keys

COMPILE_MODES = ('default', 'reduce-overhead', 'max-autotune', 'max-autotune-no-cudagraphs')
CANVAS_STEPS_PER_SCALE = 6  # By default, the longer side of `data.scale` has this many steps.
# PyTorch's default of 8 is fewer than the canvases of all views, if `dynamic` is False.
MAX_COMPILED_GRAPHS = 64


def _extract_features(detector: BaseDetector, images: Tensor) -> tuple[Tensor, ...]:
    # `Adapter` may shadow the method on the instance.
    return tuple(type(detector).extract_feat(detector, images))


class CompiledFeatures:
    """Runs detectors' backbones and necks through `torch.compile`, without modifying them.

    Args:
        canvas_step: training images are padded to multiples of this many pixels, which bounds the
            number of input shapes, and so of CUDA graphs.
        backend: see `torch.compile`.
        mode: see `torch.compile`; 'reduce-overhead' adds CUDA graphs to Inductor.
        dynamic: True compiles once for all canvases, and False once for each.
    """

    def __init__(
        self,
        canvas_step: int,
        backend: str = 'inductor',
        mode: str | None = None,
        dynamic: bool = True,
    ) -> None:
        self.canvas_step = validate_integer('compile.canvas_step', canvas_step)
        validate_choice('compile.backend', backend, torch.compiler.list_backends(exclude_tags=()))
        if mode is not None:
            validate_choice('compile.mode', mode, COMPILE_MODES)
            if backend != 'inductor':
                raise UserError(
                    f"compile.mode={mode!r} needs backend='inductor', not {backend!r}: remove one."
                )
        if not isinstance(dynamic, bool):
            raise UserError(f'compile.dynamic must be True or False, not {dynamic!r}.')
        self._uses_cuda_graphs = backend == 'cudagraphs' or mode in (
            'reduce-overhead',
            'max-autotune',
        )
        self._function = torch.compile(
            _extract_features, backend=backend, mode=mode, dynamic=dynamic
        )

    @classmethod
    def from_config(
        cls, cfg: Mapping[str, Any] | bool, scale: Sequence[int], size_divisor: int
    ) -> 'CompiledFeatures':
        """Build from the value of `compile`, `data.scale` and the `pad_size_divisor`."""
        if not (cfg is True or isinstance(cfg, Mapping)):
            raise UserError(f'compile must be True, False or a dict, not {cfg!r}.')
        options = dict(cfg) if isinstance(cfg, Mapping) else {}
        validate_keys('compile', options, ['canvas_step', 'backend', 'mode', 'dynamic'])
        unit = math.lcm(size_divisor, 32)
        options.setdefault(
            'canvas_step', math.ceil(max(scale) / CANVAS_STEPS_PER_SCALE / unit) * unit
        )
        features = cls(**options)
        if features.canvas_step % size_divisor:
            raise UserError(
                f"compile.canvas_step must be a multiple of the detector's pad_size_divisor, "
                f'{size_divisor}, not {features.canvas_step}.'
            )
        return features

    def start_batch(self, student: BaseDetector) -> None:
        """Let CUDA graphs overwrite the previous batch's outputs."""
        if self._uses_cuda_graphs:
            for parameter in student.parameters():
                if parameter.grad is not None:  # An accumulated gradient may be such an output.
                    parameter.grad = parameter.grad.clone()
            torch.compiler.cudagraph_mark_step_begin()

    def __call__(self, detector: BaseDetector, images: Tensor) -> tuple[Tensor, ...]:
        """Return `detector.extract_feat(images)`."""
        with torch._dynamo.config.patch(recompile_limit=MAX_COMPILED_GRAPHS):
            return self._function(detector, images)
