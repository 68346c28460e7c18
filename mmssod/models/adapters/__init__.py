"""Adapters: the only code that accesses a detector's internals."""

from torch import nn

from mmssod.models.adapters.base import CAPABILITIES, Adapter, Targets
from mmssod.models.adapters.dense import DenseAdapter
from mmssod.models.adapters.two_stage import TwoStageAdapter

__all__ = [
    'CAPABILITIES',
    'Adapter',
    'DenseAdapter',
    'Targets',
    'TwoStageAdapter',
    'get_adapter_class',
]


def get_adapter_class(detector: nn.Module) -> type[Adapter]:
    """Return the most specialized adapter class that supports `detector`."""
    adapters = (TwoStageAdapter, DenseAdapter, Adapter)
    return next(adapter for adapter in adapters if adapter.supports_detector(detector))
