"""OCL's object-wise contrastive loss (Eq. 3 and 4). The keys are the objects of all ranks."""

import torch
from torch import Tensor

from mmssod.models.losses.alignment import MASKED_LOGIT, pairwise_cosine_similarity


def _make_matching_key_mask(matching_key_indices: Tensor, num_keys: int) -> Tensor:
    return matching_key_indices[:, None] == torch.arange(
        num_keys, device=matching_key_indices.device
    )


def compute_pair_weights(
    labels: Tensor, scores: Tensor, matching_key_indices: Tensor, threshold: float
) -> Tensor:
    """Compute Eq. 3: the weight of each query-key pair as a positive.

    Args:
        labels: the predicted class of each key, (keys,).
        scores: the score of each key, (keys,).
        matching_key_indices: the key of the same object as each query, (queries,).
        threshold: two objects of one class are a positive pair if both scores exceed it.

    Returns:
        (queries, keys).
    """
    confident_scores = scores * (scores > threshold)
    weights = (
        confident_scores[matching_key_indices, None]
        * confident_scores
        * (labels[matching_key_indices, None] == labels)
    )
    return weights.masked_fill(_make_matching_key_mask(matching_key_indices, len(labels)), 1.0)


def object_contrastive_loss(
    queries: Tensor,
    keys: Tensor,
    weights: Tensor,
    matching_key_indices: Tensor,
    temperature: float,
    include_own_key: bool = False,
) -> Tensor:
    """Compute Eq. 4.

    Args:
        queries: (queries, C).
        keys: (keys, C).
        weights: the result of `compute_pair_weights`, (queries, keys).
        matching_key_indices: the key of the same object as each query, (queries,).
        temperature: divides the cosine similarities.
        include_own_key: add the query's own key to the denominator. The paper excludes it, so the
            loss can be negative.

    Returns:
        The loss of each query, (queries,); 0 with fewer than two keys.
    """
    logits = pairwise_cosine_similarity(queries, keys) / temperature
    if len(keys) < 2:
        return logits[:, :0].sum(1)
    denominator_logits = (
        logits
        if include_own_key
        else logits.masked_fill(
            _make_matching_key_mask(matching_key_indices, len(keys)), MASKED_LOGIT
        )
    )
    log_ratios = logits - denominator_logits.logsumexp(1, keepdim=True)
    return -(weights * log_ratios).sum(1) / (weights > 0).sum(1)
