"""One model's scores by all evaluators, with precision and recall at its score thresholds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mmssod.data.detections import Detections
from mmssod.data.image_set import ImageSet
from mmssod.evaluation.evaluator import Evaluator
from mmssod.evaluation.matching import Matching
from mmssod.evaluation.thresholds import compute_threshold_metrics


def compute_scores(
    truth: ImageSet,
    detections: Detections,
    evaluators: Sequence[Evaluator],
    get_thresholds: Callable[[Matching], Mapping[str, float] | None],
) -> list[dict[str, Any]]:
    """Return each evaluator's metrics. The first one's include `compute_threshold_metrics`.

    Args:
        truth: Annotated images.
        detections: Unthresholded detections on them.
        evaluators: At least one.
        get_thresholds: Returns the score thresholds, given the first evaluator's matching.
    """
    primary_scores, *secondary_scores = (evaluator(truth, detections) for evaluator in evaluators)
    matching = evaluators[0].match(truth, detections)
    metrics = compute_threshold_metrics(matching, get_thresholds(matching))
    for name, scores in primary_scores.pop('per_class').items():
        metrics['per_class'][name] = {**scores, **metrics['per_class'][name]}
    return [{**primary_scores, **metrics}, *secondary_scores]


def get_tuned_thresholds(scores: Mapping[str, Any]) -> dict[str, float] | None:
    """Return the thresholds in an entry of `compute_scores`, unless they are the default."""
    if scores.get('threshold_source') != 'validation':
        return None
    return {name: row['threshold'] for name, row in scores['per_class'].items()}
