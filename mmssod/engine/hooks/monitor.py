"""Warn about pseudo-labeling failure modes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from mmdet.registry import HOOKS
from mmengine.dist import master_only
from mmengine.hooks import Hook

from mmssod.engine.filter_hints import describe_filter_change
from mmssod.engine.optimizers.step_result import StepResult
from mmssod.utils.validation import validate_integer

if TYPE_CHECKING:
    from mmssod.engine.runner.runner import SemiRunner

MAX_PSEUDO_BOX_RATIO = 5  # relative to the ground-truth boxes per labeled image
MIN_PSEUDO_BOX_RATIO = 0.1  # relative to the peak over all windows
MAX_CLASS_FRACTION = 0.9
MIN_AP50_RATIO = 0.5  # relative to the teacher's best AP50
MIN_REFERENCE_AP50 = 0.1


def diagnose_pseudo_labels(
    name: str,
    pseudo_counts: np.ndarray,
    labeled_counts: np.ndarray,
    peak_count: float,
    classes: tuple,
    filters: Mapping[str, Any] | None = None,
) -> dict[str, str]:
    """Detect failure modes from the pseudo box statistics of one window.

    Args:
        name: Name of the pseudo box set, a key of `model.filters`.
        pseudo_counts: (C,) mean pseudo boxes per image, by class.
        labeled_counts: (C,) mean ground-truth boxes per labeled image, by class.
        peak_count: Maximum of `pseudo_counts.sum()` over all windows so far.
        classes: Class names.
        filters: The config's `model.filters`, for advice that names one of its parameters.

    Returns:
        A warning message by failure mode; empty if there is none.
    """

    def format_filter_hint(stricter: bool) -> str:
        change = describe_filter_change(filters, name, stricter)
        return change and f' Or {change}.'

    box_count = pseudo_counts.sum()
    if box_count > MAX_PSEUDO_BOX_RATIO * max(labeled_counts.sum(), 1):
        return {
            'too_many_boxes': f"The set '{name}' has {box_count:.1f} pseudo boxes per image, "
            f'versus {labeled_counts.sum():.1f} per labeled image: the teacher is probably '
            'learning its own mistakes. Lower the weight of the pseudo-label term.'
            + format_filter_hint(stricter=True)
        }
    if peak_count >= labeled_counts.sum() / 2 and box_count < MIN_PSEUDO_BOX_RATIO * peak_count:
        return {
            'too_few_boxes': f"The teacher may be collapsing: the set '{name}' has dropped from "
            f'{peak_count:.2f} to {box_count:.2f} pseudo boxes per image, probably because '
            'missed objects are trained as background. Lower the learning rate.'
            + format_filter_hint(stricter=False)
        }
    if box_count == 0:
        return {
            'no_boxes': f"No pseudo box has entered the set '{name}' in a whole monitoring window: "
            "the teacher's scores are probably too low. Increase model.burn_in."
        }
    top_class = int(pseudo_counts.argmax())
    has_enough_boxes = box_count >= labeled_counts.sum() / 2
    if (
        has_enough_boxes
        and pseudo_counts[top_class] > MAX_CLASS_FRACTION * box_count
        and labeled_counts[top_class] < labeled_counts.sum() / 2
    ):
        return {
            'dominant_class': 'The teacher may be collapsing: '
            f"{pseudo_counts[top_class] / box_count:.0%} of the set '{name}' is "
            f"'{classes[top_class]}', versus "
            f'{labeled_counts[top_class] / labeled_counts.sum():.0%} of the labeled boxes. Check '
            'that the unlabeled images contain the other classes, or increase model.burn_in.'
        }
    return {}


@HOOKS.register_module()
class PseudoLabelMonitor(Hook):
    """Warn once per failure mode and pseudo box set.

    Args:
        window: Number of steps over which box counts are averaged. Defaults to a tenth of the steps
            after burn-in, clamped to [50, 2000].
    """

    priority = 'LOW'

    def __init__(self, window: int | None = None) -> None:
        self.window = window and validate_integer('default_hooks.monitor.window', window)
        self._window_results: dict[str, list[StepResult]] = {}
        self._peak_counts: dict[str, float] = {}
        self._issued_warnings: set[tuple[str, str]] = set()

    def before_train(self, runner: 'SemiRunner') -> None:
        self._window_size = self.window or min(
            max((runner.max_iters - runner.model.burn_in) // 10, 50), 2000
        )
        previous_scores = (
            scores
            for record in runner.run_directory.read_history('val')
            for scores in record['all']
        )
        self._best_ap50 = max(
            (scores['AP50'] for scores in previous_scores if scores['model'] == 'teacher'),
            default=0.0,
        )
        labeled = runner.data.labeled
        self._labeled_counts = np.bincount(
            labeled.labels, minlength=len(runner.data.classes)
        ) / len(labeled)

    def _warn_once(self, runner: 'SemiRunner', warning_key: tuple[str, str], message: str) -> None:
        if warning_key not in self._issued_warnings:
            self._issued_warnings.add(warning_key)
            runner.warn(message)

    @master_only
    def after_step(self, runner: 'SemiRunner') -> None:
        result = runner.train_loop.last_result
        for name in runner.model.filters:
            if (key := f'per_class/{name}') not in result.value_names:
                continue
            self._window_results.setdefault(name, []).append(result)
            if len(self._window_results[name]) == self._window_size:
                counts = [item.values[key] for item in self._window_results.pop(name)]
                pseudo_counts = np.mean(counts, axis=0)
                peak_count = self._peak_counts[name] = max(
                    self._peak_counts.get(name, 0), pseudo_counts.sum()
                )
                for failure_mode, message in diagnose_pseudo_labels(
                    name,
                    pseudo_counts,
                    self._labeled_counts,
                    peak_count,
                    runner.data.classes,
                    runner.cfg.model.get('filters'),
                ).items():
                    self._warn_once(runner, (name, failure_mode), message)

    @master_only
    def after_val_epoch(self, runner: 'SemiRunner', metrics: dict[str, float]) -> None:
        ap50 = metrics.get('teacher/AP50', runner.metrics['AP50'])
        best_ap50 = self._best_ap50 = max(self._best_ap50, ap50)
        if best_ap50 >= MIN_REFERENCE_AP50 and ap50 < MIN_AP50_RATIO * best_ap50:
            self._warn_once(
                runner,
                ('', 'score'),
                f'The model has collapsed: its AP50 fell from {best_ap50:.2f} to {ap50:.2f}, '
                'probably from learning wrong pseudo boxes. The best checkpoint is kept; lower the '
                'learning rate or the weight of the pseudo-label term, or raise '
                'default_hooks.ema.keep.',
            )
