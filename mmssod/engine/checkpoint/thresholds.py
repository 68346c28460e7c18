"""The score thresholds in a checkpoint, as `meta.score_thresholds[role][class name]`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmssod.compat.weights import read_weights
from mmssod.engine.checkpoint.io import Checkpoint, write_checkpoint
from mmssod.evaluation.scoring import get_tuned_thresholds

THRESHOLDS_META_KEY = 'score_thresholds'


def write_score_thresholds(path: Path, metrics: Mapping[str, Any]) -> None:
    """Add the thresholds of a validation to its checkpoint, which was written before it.

    Args:
        path: The checkpoint. It is replaced atomically, and only if the thresholds are new.
        metrics: The result of `Validator.evaluate`.
    """
    thresholds = {
        scores['model']: values
        for scores in metrics['all']
        if (values := get_tuned_thresholds(scores))
    }
    if thresholds and (state := read_weights(path))['meta'].get(THRESHOLDS_META_KEY) != thresholds:
        state['meta'][THRESHOLDS_META_KEY] = thresholds
        write_checkpoint(path, state)


def read_score_thresholds(checkpoint: Checkpoint, role: str) -> dict[str, float] | None:
    """Return the thresholds by class name, or None if `role` was not validated at that step.

    Args:
        checkpoint: Any checkpoint. An export has one model, so `role` does not apply to it.
        role: 'teacher' or 'student'.
    """
    if 'export' in checkpoint.meta:
        return checkpoint.meta['export'].get(THRESHOLDS_META_KEY)
    return checkpoint.meta.get(THRESHOLDS_META_KEY, {}).get(role)
