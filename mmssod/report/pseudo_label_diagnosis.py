"""The state of a run's pseudo-labels, from which all advice on its filters follows."""

from functools import cached_property

import numpy as np

from mmssod.analysis.runs import PER_CLASS_PREFIX
from mmssod.engine.filter_hints import describe_filter_change
from mmssod.report.artifacts import RunArtifacts

MIN_PRECISION, MIN_RECALL = 0.5, 0.1
CANDIDATES_KEY = 'kept/candidates'


class PseudoLabelDiagnosis:
    """Statistics of the last quarter of pseudo-labeling.

    Attributes:
        has_no_candidates: The teacher produced no candidate, so no filter rejected any.
        blocking_filters: By empty set, its first filter that no candidate passed.
        absent_classes: The classes without pseudo-labels, if other classes have some.
    """

    def __init__(self, artifacts: RunArtifacts) -> None:
        self._artifacts, run = artifacts, artifacts.run
        self._filters = run.config['model'].get('filters')
        self._classification_sets = ['cls'] if 'cls' in run.set_names else run.set_names
        is_logged = len(run.get_series(CANDIDATES_KEY)[0]) > 0
        self.has_no_candidates = is_logged and not run.get_recent_mean(CANDIDATES_KEY)
        self.blocking_filters: dict[str, str] = {}
        for name in [] if self.has_no_candidates else run.set_names:
            for filter_name, kept_count in run.get_kept_per_filter(name).items():
                if not kept_count:
                    self.blocking_filters.setdefault(name, filter_name)
        kept_counts = np.sum(
            [run.get_recent_mean(PER_CLASS_PREFIX + name) for name in self._classification_sets],
            axis=0,
        )
        absent_labels = np.flatnonzero(kept_counts == 0) if kept_counts.any() else []
        self.absent_classes = [run.classes[label] for label in absent_labels]

    @cached_property
    def quality(self) -> tuple[float, float]:
        """Upper bounds of precision, at the highest threshold, and of recall, at the lowest.

        They are NaN if the teacher's validation boxes are unknown or are not the pseudo-labels.
        """
        matching, thresholds = self._artifacts.teacher_matching, self._artifacts.thresholds.values()
        if matching is None or not thresholds or self._artifacts.run.replaces_teacher_boxes:
            return np.nan, np.nan
        precisions, recalls = matching.precision_recall(
            np.array([max(thresholds), min(thresholds)])
        )
        return precisions[0], recalls[1]

    @property
    def has_low_precision(self) -> bool:
        return self.quality[0] < MIN_PRECISION

    @property
    def has_low_recall(self) -> bool:
        return self.quality[1] < MIN_RECALL

    def describe_filter_relaxation(self, set_name: str) -> str:
        """Return the change to the filter that empties `set_name`."""
        name = self.blocking_filters[set_name]
        change = describe_filter_change(self._filters, set_name, False, name)
        return change or f'check model.filters.{set_name}.{name}'

    def format_suggestions(self, stricter: bool, *other_suggestions: str) -> str:
        """Return a sentence with a change to the filters, and `other_suggestions`.

        The change is omitted if the statistics call for the opposite one, or for none, so the
        findings of one run never contradict each other.
        """
        is_empty = any(name in self.blocking_filters for name in self._classification_sets)
        needs_more_boxes = not self.has_low_precision and bool(
            self.has_low_recall or self.absent_classes
        )
        changes = []
        if not (self.has_no_candidates or is_empty) and stricter != needs_more_boxes:
            changes = [
                describe_filter_change(self._filters, name, stricter)
                for name in self._classification_sets[:1]
            ]
        sentence = ', or '.join(filter(None, [*changes, *other_suggestions]))
        return f'{sentence[0].upper()}{sentence[1:]}.'
