"""MA-GCP's global class prototypes (Eq. 2 and 3)."""

import torch
import torch.nn.functional as F
from mmengine.dist import all_reduce
from torch import Tensor, nn


class Prototypes(nn.Module):
    """An exponential moving average of each class's labeled features, identical on every rank.

    Args:
        num_classes: the number of prototypes.
        channels: the feature size.
        keep: alpha, the EMA decay.
        decay_absent: if True, as in the paper, prototypes are initialized randomly and a class
            absent from the batch is updated with zeros. If False, absent classes are unchanged and
            a prototype is initialized with its class's first batch mean.
    """

    vectors: Tensor
    seen: Tensor
    totals: Tensor

    def __init__(self, num_classes: int, channels: int, keep: float, decay_absent: bool) -> None:
        super().__init__()
        self.keep = keep
        self.decay_absent = decay_absent
        self.register_buffer('vectors', torch.randn(num_classes, channels))
        self.register_buffer('seen', torch.zeros(num_classes, dtype=torch.bool))
        # Per class: the feature sum and count, over the batches of one optimizer step.
        self.register_buffer('totals', torch.zeros(num_classes, channels + 1), persistent=False)

    def get_vectors_and_mask(self) -> tuple[Tensor, Tensor | None]:
        """Return the prototypes, (classes, channels), and a (classes,) mask or None for all."""
        return self.vectors.clone(), None if self.decay_absent else self.seen.clone()

    @torch.no_grad()
    def update(self, features: Tensor, labels: Tensor, commit: bool = True) -> None:
        """Accumulate features over all ranks, and apply Eq. 3 if `commit`.

        Args:
            features: (N, channels).
            labels: class indices, (N,).
            commit: True for the last batch of an optimizer step.
        """
        totals = torch.zeros_like(self.totals).index_add_(
            0, labels, F.pad(features, (0, 1), value=1)
        )
        all_reduce(totals)
        self.totals += totals
        if not commit:
            return
        sums, counts = self.totals[:, :-1], self.totals[:, -1:]
        batch_means = sums / counts.clamp(min=1)
        updated_vectors = self.vectors.lerp(batch_means, 1 - self.keep)
        if not self.decay_absent:
            updated_vectors = torch.where(self.seen[:, None], updated_vectors, batch_means)
            updated_vectors = torch.where(counts > 0, updated_vectors, self.vectors)
        self.vectors.copy_(updated_vectors)
        self.seen |= counts[:, 0] > 0
        self.totals.zero_()
