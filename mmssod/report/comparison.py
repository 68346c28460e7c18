"""Which runs are comparable, and a run's gain over its baseline."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmssod.analysis.runs import BATCH_SIZE_KEY, Run
from mmssod.config.diff import diff_settings, is_in_sections
from mmssod.data.config import LEGACY_SPLIT_VERSION, SPLIT_VERSION
from mmssod.data.detections import Detections
from mmssod.data.image_set import ImageSet
from mmssod.evaluation import Evaluator, paired_interval
from mmssod.report.artifacts import RunArtifacts

# The bootstrap's cost is linear in the detections, and COCO has hundreds of thousands.
RESAMPLE_COUNT, REDUCED_RESAMPLE_COUNT, LARGE_DETECTION_COUNT = 1000, 200, 50_000
TRAINING_SECTIONS = (
    *('model.detector', 'data.scale', 'views.labeled', 'optim_wrapper', 'param_scheduler'),
    *('default_hooks.ema', 'model.burn_in', 'load_from', BATCH_SIZE_KEY),
)


@dataclass(frozen=True)
class Gain:
    value: float
    low: float | None = None  # bounds of the 95% interval, which needs the validation data
    high: float | None = None

    @property
    def significance(self) -> str:
        if self.low is None or self.high is None:
            return 'unknown'
        return 'better' if self.low > 0 else 'worse' if self.high < 0 else 'noise'


@dataclass(frozen=True)
class Comparison:
    baseline: RunArtifacts
    gains: dict[str, Gain]  # by 'AP' and 'AP50'
    mismatches: list[str]
    has_verified_labels: bool  # Recorded digests prove that both runs had the same labels.


def _find_differing_sections(first: Run, second: Run, sections: Sequence[str]) -> list[str]:
    keys = diff_settings(first.settings, second.settings)
    return [name for name in sections if any(is_in_sections(key, [name]) for key in keys)]


def _are_aligned(first: ImageSet, second: ImageSet) -> bool:
    """Return whether both sets have the same annotations, in the same order."""
    names = [list(map(os.path.basename, images.paths)) for images in (first, second)]
    return names[0] == names[1] and all(
        np.array_equal(getattr(first, column), getattr(second, column))
        for column in ('offsets', 'boxes', 'labels', 'crowd', 'difficult')
    )


def _get_split_version(run: Run) -> int:
    """Return `data.split_version`, or its default in the release that started the run."""
    default = SPLIT_VERSION if 'val_digest' in run.starts[0] else LEGACY_SPLIT_VERSION
    return run.settings.get('data.split_version', default)


def _have_same_validation_data(first: RunArtifacts, second: RunArtifacts) -> bool:
    if first.val_images is not None and second.val_images is not None:
        return _are_aligned(first.val_images, second.val_images)
    digests = [artifacts.run.start.get('val_digest') for artifacts in (first, second)]
    if all(digests):
        return digests[0] == digests[1]
    sections = ['validation images', 'data.val', 'data.hold_out', 'data.subset']
    if not any(is_in_sections(key, ['data.val']) for key in first.run.settings):
        # The validation images are held out from the labeled sources.
        if _get_split_version(first.run) != _get_split_version(second.run):
            return False
        sections.append('data.labeled')
    return not _find_differing_sections(first.run, second.run, sections)


def get_incompatibility_reason(first: RunArtifacts, second: RunArtifacts) -> str | None:
    """Return why the scores of `second` are not comparable with those of `first`, or None."""
    if first.run.classes != second.run.classes:
        is_reordered = set(first.run.classes) == set(second.run.classes)
        return 'has its classes in another order' if is_reordered else 'has other classes'
    if not _have_same_validation_data(first, second):
        return 'was scored on other validation images'
    if len({run.scores['evaluator'] for run in (first.run, second.run) if run.scores}) > 1:
        return 'was scored by another evaluator'
    return None


def _get_labeled_digests(run: Run) -> set[str | None]:
    """Return the digests over all starts and resumes. Version 0.1.0 recorded none."""
    return {start.get('labeled_digest') for start in run.starts}


def _has_verified_labels(run: Run, baseline: Run) -> bool:
    digests = _get_labeled_digests(run) | _get_labeled_digests(baseline)
    return len(digests) == 1 and None not in digests


def _find_label_mismatch(method: RunArtifacts, baseline: RunArtifacts) -> str | None:
    expected, actual = method.run.start, baseline.run.start
    if actual['labeled'] != expected['labeled']:
        return f'it has {actual["labeled"]:,} labeled images, not {expected["labeled"]:,}'
    recorded_digests = [
        _get_labeled_digests(run_artifacts.run) - {None} for run_artifacts in (method, baseline)
    ]
    if any(len(digests) > 1 for digests in recorded_digests):
        return 'the labels of one run changed when it was resumed'
    if (
        actual['boxes_per_class'] != expected['boxes_per_class']
        or len(set.union(*recorded_digests)) > 1
    ):
        return 'it has other labels'
    current_digests = {
        run_artifacts.current_labeled_digest for run_artifacts in (method, baseline)
    } - {None}
    if len(current_digests.union(*recorded_digests)) > 1:
        return 'it has other labels, according to the current annotation files'
    return None


def _find_mismatches(method: RunArtifacts, baseline: RunArtifacts) -> list[str]:
    """Describe how `baseline` differs from `method` other than in the unlabeled images."""
    expected, actual = method.run.scores, baseline.run.scores
    assert expected and actual
    mismatches = list(filter(None, [_find_label_mismatch(method, baseline)]))
    if actual['step'] != expected['step']:
        mismatches.append(f'it trained for {actual["step"]:,} steps, not {expected["step"]:,}')
    if actual['model'] != expected['model']:
        mismatches.append(f"its score is the {actual['model']}'s")
    if sections := _find_differing_sections(method.run, baseline.run, TRAINING_SECTIONS):
        mismatches.append(f'it differs in {", ".join(sections)}')
    return mismatches


def estimate_gains(
    images: ImageSet, detections: Detections, reference: Detections, evaluator: Evaluator | None
) -> dict[str, Gain]:
    """Return the gains in 'AP' and 'AP50' of `detections` over `reference`, with intervals."""
    count = RESAMPLE_COUNT if len(detections) <= LARGE_DETECTION_COUNT else REDUCED_RESAMPLE_COUNT
    intervals = paired_interval(images, detections, reference, 0, evaluator, count)
    return {
        name: Gain(interval['gain'], interval['low'], interval['high'])
        for name, interval in intervals.items()
    }


def _compute_gains(method: RunArtifacts, baseline: RunArtifacts) -> dict[str, Gain]:
    images, detections = method.val_images, method.detections
    if (
        images is None
        or detections is None
        or baseline.val_images is None
        or baseline.detections is None
    ):
        scores, reference = method.run.scores, baseline.run.scores
        assert scores and reference
        return {name: Gain((scores[name] or 0) - (reference[name] or 0)) for name in ('AP', 'AP50')}
    return estimate_gains(images, detections, baseline.detections, method.evaluator)


def compare_with_baseline(
    method: RunArtifacts, baselines: Sequence[RunArtifacts]
) -> Comparison | None:
    """Compare a finished run with the best matched of the finished, comparable `baselines`."""
    candidates = [
        baseline
        for baseline in baselines
        if baseline.run.is_finished and not get_incompatibility_reason(method, baseline)
    ]
    if not (candidates and method.run.is_finished):
        return None
    closest_baseline = min(
        candidates,
        key=lambda baseline: (
            len(_find_mismatches(method, baseline)),
            not _has_verified_labels(method.run, baseline.run),
            baseline.run.name,
        ),
    )
    return Comparison(
        closest_baseline,
        _compute_gains(method, closest_baseline),
        _find_mismatches(method, closest_baseline),
        _has_verified_labels(method.run, closest_baseline.run),
    )
