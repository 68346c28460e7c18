"""Counts, on any device, what limits a fast GPU: operator calls and host synchronizations.

An operator synchronizes if the host needs its result: a value, or the size of its output. On a
CPU, the portable code that replaces a Triton kernel counts as that kernel does on a GPU: as
one call without synchronization. `tests/gpu` checks the count with CUDA's own detector.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.flop_counter import flop_registry

from mmssod.models.layers import pyramid
from mmssod.models.task_modules import nms
from mmssod.utils import device

SYNCHRONIZING_OPS = ('_local_scalar_dense', 'nonzero', 'masked_select', 'nms', 'bincount', 'equal')
INDEXING_OPS = ('index', 'index_put', 'index_put_', '_index_put_impl_')
# On a CPU these never reach the dispatcher. `new_tensor` is a blocking host-to-device copy.
SYNCHRONIZING_METHODS = ('tolist', 'cpu', 'new_tensor')


def _is_synchronizing(name: str, args: tuple, kwargs: dict) -> bool:
    if name in INDEXING_OPS:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == 'repeat_interleave':
        return kwargs.get('output_size') is None
    return name in SYNCHRONIZING_OPS or 'unique' in name


class _OperatorCounter(TorchDispatchMode):
    def __init__(self, sync_counts: Counter) -> None:
        super().__init__()
        self.call_count, self.flops, self.sync_counts = 0, 0, sync_counts

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        self.call_count += 1
        if _is_synchronizing(name := op.overloadpacket.__name__, args, kwargs or {}):
            self.sync_counts[name] += 1
        result = op(*args, **(kwargs or {}))
        if count_flops := flop_registry.get(op.overloadpacket):
            self.flops += count_flops(*args, **(kwargs or {}), out_val=result)
        return result


class _MethodCounter(TorchFunctionMode):
    def __init__(self, sync_counts: Counter) -> None:
        super().__init__()
        self.sync_counts = sync_counts

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ in SYNCHRONIZING_METHODS:
            self.sync_counts[func.__name__] += 1
        return func(*args, **(kwargs or {}))


def _count_as_one_call(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def call_uncounted(*args: Any) -> torch.Tensor:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            result = function(*args)
        return result.clone()

    return call_uncounted


def _pool_with_embedding_bag(flat_features: torch.Tensor, *args: Any) -> torch.Tensor:
    holder: Any = SimpleNamespace(flat_features=flat_features, channels=flat_features.shape[1])
    return pyramid.FeaturePyramid.pool_with_embedding_bag(holder, *args)


# It has the interface of the module `triton_kernels`.
PORTABLE_KERNELS = SimpleNamespace(
    MAX_NMS_GROUP_SIZE=8192,
    compute_nms_mask=_count_as_one_call(lambda *args: nms.suppress_with_torchvision(*args[:3])),
    RoIAlign=SimpleNamespace(apply=_count_as_one_call(_pool_with_embedding_bag)),
)


def count_operations(function: Callable[[], object]) -> dict[str, Any]:
    """Call `function` once with the GPU code paths enabled.

    Returns:
        The totals `operator_calls`, `synchronizations` and `gigaflops`, and `sync_counts`, the
        synchronizations by operator name.
    """
    sync_counts: Counter[str] = Counter()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(device, 'is_on_cpu', return_value=False))
        if not torch.cuda.is_available():
            for module in (nms, pyramid):
                stack.enter_context(
                    mock.patch.object(module, 'get_kernels', return_value=PORTABLE_KERNELS)
                )
        counter = stack.enter_context(_OperatorCounter(sync_counts))
        stack.enter_context(_MethodCounter(sync_counts))
        function()
    return {
        'operator_calls': counter.call_count,
        'synchronizations': sync_counts.total(),
        'sync_counts': dict(sync_counts),
        'gigaflops': counter.flops / 1e9,
    }
