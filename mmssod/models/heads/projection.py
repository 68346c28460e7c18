"""OCL's projection and prediction heads (the paper's Table 8)."""

from torch import Tensor, nn

from mmssod.utils.validation import validate_integer


class ObjectBatchNorm(nn.BatchNorm1d):
    """Batch norm over the objects of a step, with batch statistics in evaluation mode too."""

    def __init__(self, channels: int, affine: bool = True) -> None:
        super().__init__(channels, affine=affine, track_running_stats=False)

    def forward(self, inputs: Tensor) -> Tensor:
        if len(inputs) != 1:
            return super().forward(inputs)
        # A single row has no batch statistics. Centering it would leave only rounding errors, and
        # the gradient of cosine similarity is unbounded as the norm approaches 0.
        return inputs * self.weight + self.bias if self.affine else inputs


def _build_mlp_layers(in_channels: int, hidden_channels: int, out_channels: int) -> list[nn.Module]:
    validate_integer('hidden_channels', hidden_channels)
    validate_integer('channels', out_channels)
    return [
        nn.Linear(in_channels, hidden_channels, bias=False),
        ObjectBatchNorm(hidden_channels),
        nn.ReLU(),
        nn.Linear(hidden_channels, out_channels, bias=False),
    ]


def build_projection_head(in_channels: int, hidden_channels: int, out_channels: int) -> nn.Module:
    """Build a two-layer MLP with a final batch norm: (N, in_channels) to (N, out_channels)."""
    layers = _build_mlp_layers(in_channels, hidden_channels, out_channels)
    return nn.Sequential(*layers, ObjectBatchNorm(out_channels, affine=False))


def build_prediction_head(channels: int, hidden_channels: int) -> nn.Module:
    """Build a two-layer MLP that maps (N, channels) to (N, channels)."""
    return nn.Sequential(*_build_mlp_layers(channels, hidden_channels, channels))
