"""Batched `MaxIoUAssigner` and `RandomSampler`, without host synchronization."""

from typing import NamedTuple

import torch
from mmdet.models.task_modules import BaseAssigner, MaxIoUAssigner
from mmdet.models.task_modules.samplers import BaseSampler, RandomSampler
from torch import Tensor

from mmssod.structures.box_ops import pairwise_iou
from mmssod.structures.boxes import Boxes

BACKGROUND = -1
IGNORED = -2
# Boxes are matched in chunks, so that an IoU matrix has at most this many elements.
MAX_IOU_MATRIX_SIZE = 2**25


class SamplingResult(NamedTuple):
    """The sampled priors of each image, positives first. Every tensor is (images, samples).

    Attributes:
        prior_indices: the index of each sampled prior.
        box_indices: the index of the matched box, `BACKGROUND`, or `IGNORED` for padding.
        ious: the prior's highest IoU with any box.
    """

    prior_indices: Tensor
    box_indices: Tensor
    ious: Tensor


def supports_assigner_and_sampler(assigner: BaseAssigner, sampler: BaseSampler) -> bool:
    """Return whether `assign_priors` and `sample_priors` reproduce these two modules."""
    return (
        type(assigner) is MaxIoUAssigner
        and isinstance(assigner.neg_iou_thr, float)
        and assigner.gt_max_assign_all
        and type(assigner.iou_calculator).__name__ == 'BboxOverlaps2D'
        and type(sampler) is RandomSampler
        and sampler.neg_pos_ub < 0
    )


def assign_priors(
    assigner: MaxIoUAssigner, priors: Tensor, prior_mask: Tensor, boxes: Boxes
) -> tuple[Tensor, Tensor]:
    """Assign a box to each prior, as `MaxIoUAssigner` does.

    Args:
        assigner: provides the IoU thresholds.
        priors: (images, priors, 4), or (1, priors, 4) if all images share them.
        prior_mask: (images, priors). Priors marked False are `IGNORED`.
        boxes: the target boxes.

    Returns:
        Each prior's box index (or `BACKGROUND` or `IGNORED`) and its highest IoU, both
        (images, priors).
    """
    best_ious = priors.new_zeros(prior_mask.shape)
    best_indices = torch.zeros_like(prior_mask, dtype=torch.long)
    low_quality_matches = torch.zeros_like(prior_mask, dtype=torch.int32)
    chunk_size = max(1, MAX_IOU_MATRIX_SIZE // prior_mask.numel())
    for start in range(0, boxes.valid.shape[1], chunk_size):
        valid = boxes.valid[:, start : start + chunk_size, None]
        ious = pairwise_iou(boxes.xyxy[:, start : start + chunk_size] * valid, priors)
        ious *= prior_mask[:, None]
        # One-based, so that 0 means no match.
        box_ids = torch.arange(start + 1, start + valid.shape[1] + 1, device=ious.device).int()
        chunk_ious, chunk_indices = ious.max(dim=1)
        best_indices = torch.where(chunk_ious > best_ious, chunk_indices + start, best_indices)
        best_ious = torch.maximum(chunk_ious, best_ious)
        if assigner.match_low_quality:
            # Each box matches its highest-IoU priors. On a conflict, the higher box index wins.
            box_max_ious = ious.amax(dim=2, keepdim=True)
            box_max_ious = torch.where(
                valid & (box_max_ious >= assigner.min_pos_iou), box_max_ious, torch.inf
            )
            low_quality_matches = torch.maximum(
                low_quality_matches, ((ious == box_max_ious) * box_ids[:, None]).amax(dim=1)
            )
    box_indices = torch.where(best_ious < assigner.neg_iou_thr, BACKGROUND, IGNORED)
    box_indices = torch.where(best_ious >= assigner.pos_iou_thr, best_indices, box_indices)
    box_indices = torch.where(low_quality_matches > 0, low_quality_matches - 1, box_indices)
    return box_indices.masked_fill_(~prior_mask, IGNORED), best_ious


def generate_random_keys(like: Tensor) -> Tensor:
    """Return uniform random keys in [0, 1) with the shape of `like`.

    `sample_priors` selects the top-k keys.
    """
    return torch.rand(like.shape, device=like.device)


def sample_priors(sampler: RandomSampler, box_indices: Tensor, ious: Tensor) -> SamplingResult:
    """Sample positives up to `pos_fraction`, and fill the remainder with negatives.

    Args:
        sampler: provides `num` and `pos_fraction`.
        box_indices: the assignment from `assign_priors`, (images, priors).
        ious: each prior's highest IoU, (images, priors).

    Returns:
        At most `sampler.num` priors per image.
    """
    keys = generate_random_keys(box_indices)
    max_positives = min(int(sampler.num * sampler.pos_fraction), box_indices.shape[1])
    positive_keys, positive_indices = torch.where(box_indices >= 0, keys, -1).topk(
        max_positives, sorted=False
    )
    priority = torch.where(box_indices == BACKGROUND, keys, -1)
    priority.scatter_add_(1, positive_indices, (positive_keys >= 0) * 3.0)
    priority, prior_indices = priority.topk(min(sampler.num, box_indices.shape[1]))
    sampled_box_indices = box_indices.gather(1, prior_indices).masked_fill_(priority < 0, IGNORED)
    return SamplingResult(prior_indices, sampled_box_indices, ious.gather(1, prior_indices))
