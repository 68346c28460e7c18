"""MA-GCP's alignment losses between pseudo boxes and the RoIs matched to them."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Finite, so that a fully masked row has no NaN gradient.
MASKED_LOGIT = -1e9


def pairwise_cosine_similarity(first: Tensor, second: Tensor) -> Tensor:
    """Return the cosine similarities, (N, M), of (N, C) and (M, C) vectors."""
    return F.normalize(first, dim=1) @ F.normalize(second, dim=1).T


def pairwise_negative_distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the negated Euclidean distances, (N, M), of (N, C) and (M, C) vectors."""
    return -torch.cdist(first, second)


SIMILARITIES = {
    'cosine': pairwise_cosine_similarity,
    'l2': pairwise_negative_distance,
}  # Eq. 9 and 10


def prototype_alignment_loss(
    box_features: Tensor,
    roi_features: Tensor,
    box_indices: Tensor,
    prototypes: Tensor,
    similarity: str = 'cosine',
    temperature: float = 1.0,
    class_mask: Tensor | None = None,
) -> Tensor:
    """Compute Eq. 4 and 5: the cross-entropy between distributions over the class prototypes.

    Args:
        box_features: (boxes, C).
        roi_features: (RoIs, C).
        box_indices: the box matched to each RoI, (RoIs,).
        prototypes: (classes, C).
        similarity: a key of `SIMILARITIES`.
        temperature: divides the similarities.
        class_mask: the prototypes to use, (classes,), or None for all.

    Returns:
        The loss of each RoI, (RoIs,).
    """

    def compute_log_probabilities(features: Tensor) -> Tensor:
        logits = SIMILARITIES[similarity](features, prototypes) / temperature
        return (
            logits if class_mask is None else logits.masked_fill(~class_mask, MASKED_LOGIT)
        ).log_softmax(1)

    targets = compute_log_probabilities(box_features).exp().index_select(0, box_indices)
    losses = -(targets * compute_log_probabilities(roi_features)).sum(1)
    return losses if class_mask is None else losses * class_mask.any()


def contrastive_alignment_loss(
    box_features: Tensor,
    roi_features: Tensor,
    box_indices: Tensor,
    temperature: float = 1.0,
    include_positive: bool = False,
    box_image_indices: Tensor | None = None,
) -> Tensor:
    """Compute Eq. 7: contrast a box's RoI with the RoIs of the other boxes of its image.

    Args:
        box_features: (boxes, C).
        roi_features: (RoIs, C).
        box_indices: the box matched to each RoI, (RoIs,).
        temperature: divides the similarities.
        include_positive: add the positive pair to the denominator, as InfoNCE does.
        box_image_indices: the image of each box, (boxes,), or None for a single image.

    Returns:
        The loss of each RoI, (RoIs,); 0 if its box has no negatives.
    """
    logits = pairwise_cosine_similarity(box_features, roi_features) / temperature
    negative_mask = (
        torch.arange(len(box_features), device=box_indices.device)[:, None] != box_indices
    )
    if box_image_indices is not None:
        negative_mask &= box_image_indices[:, None] == box_image_indices[box_indices]
    positive_logits = logits.gather(0, box_indices[None])[0]
    log_denominators = (
        logits.masked_fill(~negative_mask, MASKED_LOGIT).logsumexp(1).index_select(0, box_indices)
    )
    if include_positive:
        log_denominators = torch.logaddexp(log_denominators, positive_logits)
    return (log_denominators - positive_logits) * negative_mask.any(1)[box_indices]


def siamese_alignment_loss(
    box_features: Tensor, roi_features: Tensor, box_indices: Tensor
) -> Tensor:
    """Compute Eq. 8: the negative cosine similarity between a RoI and its box.

    Args:
        box_features: (boxes, C), which receive no gradient.
        roi_features: (RoIs, C).
        box_indices: the box matched to each RoI, (RoIs,).

    Returns:
        The loss of each RoI, (RoIs,).
    """
    return -F.cosine_similarity(roi_features, box_features.detach()[box_indices], dim=1)
