"""Paired bootstrap confidence interval of the AP difference between two models."""

from typing import Any

import numpy as np

from mmssod.data.detections import Detections
from mmssod.data.image_set import ImageSet
from mmssod.errors import UserError
from mmssod.evaluation.coco import CocoAP
from mmssod.evaluation.evaluator import Evaluator
from mmssod.evaluation.matching import IOU_50_INDEX

MAX_ELEMENTS_PER_BATCH = 4_000_000


def paired_interval(
    truth: ImageSet,
    detections_a: Detections,
    detections_b: Detections,
    seed: int = 0,
    evaluator: Evaluator | None = None,
    resamples: int = 1000,
) -> dict[str, Any]:
    """Estimate the AP gain of model A over model B, with a 95% percentile bootstrap interval.

    Both models are evaluated on the same resamples of the images. The interval covers the sampling
    variance of the validation set, not the variance of training.

    Args:
        truth: Annotated validation images.
        detections_a: Detections of model A.
        detections_b: Detections of model B.
        seed: Seed of the resampling.
        evaluator: Defaults to `CocoAP()`.
        resamples: Number of bootstrap resamples.

    Returns:
        `{'AP': {'gain', 'low', 'high'}, 'AP50': {...}}`.
    """
    evaluator = evaluator or CocoAP()
    recall_points = evaluator.recall_points
    matching_a, matching_b = (
        evaluator.match(truth, detections_a),
        evaluator.match(truth, detections_b),
    )
    if not matching_a.gt_valid.any():
        raise UserError(
            'The validation set has no ground-truth boxes, so the AP gain is undefined.'
        )

    def compute_gains(weights: np.ndarray | None) -> np.ndarray:
        """Return (resamples, thresholds) AP differences, omitting resamples without boxes."""
        per_class_gains = matching_a.compute_average_precision(recall_points, weights)
        per_class_gains -= matching_b.compute_average_precision(recall_points, weights)
        return np.nanmean(per_class_gains[~np.isnan(per_class_gains).all((1, 2))], axis=1)

    rng = np.random.RandomState(seed)  # unlike Generator, its stream is frozen across versions

    def sample_weights(count: int) -> np.ndarray:
        indices = rng.randint(len(truth), size=(count, len(truth)))
        return np.array([np.bincount(row, minlength=len(truth)) for row in indices], np.int32)

    label_arrays = (matching_a.detections.labels, matching_b.detections.labels, truth.labels)
    max_row_length = max(
        len(truth), *(int(np.bincount(labels, minlength=1).max()) for labels in label_arrays)
    )
    batch_size = max(1, MAX_ELEMENTS_PER_BATCH // max_row_length)
    resampled_gains = np.concatenate(
        [
            compute_gains(sample_weights(min(batch_size, resamples - start)))
            for start in range(0, resamples, batch_size)
        ]
    )
    [observed_gains] = compute_gains(None)
    result = {}
    for name, thresholds in ('AP', slice(None)), ('AP50', slice(IOU_50_INDEX, IOU_50_INDEX + 1)):
        low, high = np.percentile(resampled_gains[:, thresholds].mean(1), [2.5, 97.5]).tolist()
        result[name] = {'gain': float(observed_gains[thresholds].mean()), 'low': low, 'high': high}
    return result
