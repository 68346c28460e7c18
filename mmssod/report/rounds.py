"""Comparing two labeling rounds, whose validation images and classes may differ."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from mmssod.data.classes import find_classes, remap_classes
from mmssod.data.detections import Detections
from mmssod.data.fingerprints import compute_fingerprints
from mmssod.data.image_set import ImageSet
from mmssod.data.load import LoadedData
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.checkpoint.split_record import RunSplit
from mmssod.engine.detector import Detector
from mmssod.engine.validation import Validator
from mmssod.errors import UserError
from mmssod.report.artifacts import RunArtifacts
from mmssod.report.comparison import Gain, estimate_gains, get_incompatibility_reason

MAX_INFERENCE_IMAGES = 500


@dataclass(frozen=True)
class RoundComparison:
    previous: RunArtifacts
    gains: dict[str, Gain]  # by 'AP' and 'AP50'
    images: ImageSet  # those compared on, with the classes that both runs have
    previous_ap: float | None  # on `images`


def iter_round_pairs(runs: Sequence[RunArtifacts]) -> Iterator[tuple[RunArtifacts, RunArtifacts]]:
    """Yield each run after the preceding one of its kind, baseline or not."""
    for is_baseline in (False, True):
        yield from pairwise(
            artifacts for artifacts in runs if artifacts.run.is_baseline == is_baseline
        )
    if len(runs) == 2 and runs[0].run.is_baseline != runs[1].run.is_baseline:
        first, second = sorted(runs, key=lambda artifacts: artifacts.run.start['labeled'])
        has_more_labels = second.run.start['labeled'] > first.run.start['labeled']
        if has_more_labels and get_incompatibility_reason(first, second):
            yield first, second


def _find_held_out_images(images: ImageSet, runs: Sequence[RunArtifacts]) -> np.ndarray:
    """Return the indices of the `images` that none of `runs` was trained on, labeled or not."""
    fingerprints = dict(val=compute_fingerprints(list(images.paths)))
    data = LoadedData(images.classes, val=images, fingerprints=fingerprints)
    is_held_out = np.ones(len(images), bool)
    for artifacts in runs:
        if artifacts.checkpoint_path is None:
            raise UserError(f"'{artifacts.run.name}' has no readable checkpoint of its last step.")
        root = None if artifacts.data_root is None else str(artifacts.data_root)
        split = RunSplit(data, dict(root=root), Checkpoint.read(artifacts.checkpoint_path))
        if split.metrics.get('training_images_unknown'):
            raise UserError(f"The training images of '{artifacts.run.name}' are unknown.")
        is_held_out &= ~split.is_leaked
    return np.flatnonzero(is_held_out)


def _remap_column(detections: Detections, column: str, new_values: np.ndarray) -> Detections:
    """Map the `column` of `detections` through `new_values`, dropping the rows that map to -1."""
    values = new_values[getattr(detections, column)]
    return replace(detections, **{column: values})[values >= 0]


def _detect_on_held_out_images(
    previous: RunArtifacts, current: RunArtifacts, images: ImageSet, detections: Detections
) -> tuple[ImageSet, Detections, Detections]:
    """Return the comparable part of `images`, with the detections of `current` and `previous`."""
    is_shared = find_classes(images.classes, previous.run.classes) >= 0
    classes = tuple(name for name, has_match in zip(images.classes, is_shared) if has_match)
    if not classes:
        raise UserError('The runs have no class in common.')
    held_out_indices = _find_held_out_images(images, [previous, current])
    indices = np.sort(np.random.RandomState(0).permutation(held_out_indices)[:MAX_INFERENCE_IMAGES])
    subset = remap_classes(images.select(indices), classes)
    if not (~subset.crowd).any():
        raise UserError(
            f"No validation image of '{current.run.name}' with a box is new to both runs: compare "
            'them on other images, with mmssod test RUN DATASET.'
        )
    positions = np.full(len(images), -1)
    positions[indices] = np.arange(len(indices))
    assert previous.checkpoint_path and previous.run.scores
    detector, role = Detector(previous.checkpoint_path), previous.run.scores['model']
    validator = Validator(
        detector.model, remap_classes(subset, detector.classes), detector.config, role
    )
    validator.evaluate()
    detections = _remap_column(detections, 'images', positions)
    return (
        subset,
        _remap_column(detections, 'labels', find_classes(images.classes, classes)),
        _remap_column(
            validator.detections[role], 'labels', find_classes(detector.classes, classes)
        ),
    )


def compare_rounds(previous: RunArtifacts, current: RunArtifacts) -> RoundComparison:
    """Estimate the gain of `current` over `previous`, on the validation images of `current`.

    If those of `previous` differ, its model is run on the ones that neither run was trained on.

    Raises:
        UserError: With the reason, if the runs cannot be compared.
    """
    images, detections, evaluator = current.val_images, current.detections, current.evaluator
    if not (previous.run.is_finished and current.run.is_finished):
        raise UserError('That needs both runs to have finished.')
    if images is None or detections is None or evaluator is None:
        raise UserError(f"That needs the validation data and detections of '{current.run.name}'.")
    reference = previous.detections
    is_comparable = previous.val_images is not None and not get_incompatibility_reason(
        previous, current
    )
    if reference is None or not is_comparable:
        images, detections, reference = _detect_on_held_out_images(
            previous, current, images, detections
        )
    previous_ap = evaluator.summarize(evaluator.match(images, reference))['AP']
    if previous_ap is None:
        raise UserError('The evaluator ignores every box of the images that are new to both runs.')
    gains = estimate_gains(images, detections, reference, evaluator)
    return RoundComparison(previous, gains, images, previous_ap)
