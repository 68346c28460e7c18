"""The base class of filters, terms and refiners, which declare the capabilities they require."""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class DetectorInfo:
    """The detector's properties that a component needs to create its layers."""

    num_classes: int
    embedding_size: int | None  # None for a detector without embeddings


class Component(nn.Module):
    """Keep state in buffers: they are checkpointed, and rolled back when a step is skipped."""

    needs: tuple[str, ...] = ()  # keys of `adapters.CAPABILITIES`

    def setup(self, detector: DetectorInfo) -> None:
        """Create the layers and buffers whose size depends on the detector."""
