"""Base class and registry of the evaluators."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from mmssod.data.detections import Detections
from mmssod.data.image_set import ImageSet
from mmssod.evaluation.matching import IOU_50_INDEX, IOU_75_INDEX, Matching
from mmssod.utils.registry import Registry

EVALUATORS = Registry()


class Evaluator(ABC):
    """Base class of evaluators. Register a subclass in `EVALUATORS` to use it in `val_evaluator`.

    Attributes:
        name: Identifies the protocol in the metrics, so it must differ between configurations.
        recall_points: Recalls at which precision is sampled; None integrates the whole curve.
    """

    name: str
    recall_points: np.ndarray | None

    @abstractmethod
    def match(self, truth: ImageSet, detections: Detections) -> Matching:
        """Match `detections` to the ground truth by this evaluator's protocol."""

    def __call__(self, truth: ImageSet, detections: Detections) -> dict[str, Any]:
        """Return JSON-serializable metrics in [0, 1]."""
        return self.summarize(self.match(truth, detections))

    def summarize(self, matching: Matching) -> dict[str, Any]:
        """Return the overall and per-class AP of `matching`."""
        [scores] = matching.compute_average_precision(self.recall_points)
        return {
            'evaluator': self.name,
            'AP': compute_mean_score(scores),
            'AP50': compute_mean_score(scores[:, IOU_50_INDEX]),
            'AP75': compute_mean_score(scores[:, IOU_75_INDEX]),
            'per_class': {
                name: {
                    'AP': compute_mean_score(row),
                    'AP50': compute_mean_score(row[[IOU_50_INDEX]]),
                }
                for name, row in zip(matching.truth.classes, scores)
            },
        }


def compute_mean_score(scores: np.ndarray) -> float | None:
    """Return the mean of `scores`, ignoring NaN (no ground truth); None if all are NaN."""
    scores = scores[~np.isnan(scores)]
    return min(float(scores.mean()), 1.0) if len(scores) else None
