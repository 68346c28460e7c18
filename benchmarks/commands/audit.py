"""Measure how many injected label errors `mmssod audit` ranks in the top tenth.

    python -m benchmarks audit --data-root data --dataset voc07

Each fold corrupts 10% of the boxes on the protocol's validation images, trains a detector on these
labels, and audits that run. The errors are in equal parts:

  missing      the box is deleted
  wrong_class  it gets another class, uniformly
  loose        each edge moves outward by up to 50% of the side, to an IoU of 0.35 to 0.6

The score is the fraction of the N injected errors that are among the top N findings. A
finding must name the corrupted annotation, or overlap the deleted one by an IoU of 0.3. A finding
of an error in the published labels counts as wrong.
Difficult boxes are not corrupted.
--tuning uses as many of the protocol's training images instead.
"""

import argparse
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from benchmarks.gain.label_sets import add_common_arguments, train_on_labels
from benchmarks.gain.rows import load_protocol
from mmssod.apis.audit import audit_labels
from mmssod.curation.findings import Finding
from mmssod.data.image_set import ImageSet, compute_offsets
from mmssod.data.load import load_data
from mmssod.evaluation.error_analysis import compute_ious
from mmssod.evaluation.matching import compute_box_areas

KINDS = ('loose', 'missing', 'wrong_class')
CORRUPTED_FRACTION = 0.1
MAX_MARGIN, LOOSE_IOU_RANGE, MAX_ATTEMPTS = 0.5, (0.35, 0.6), 20
MIN_MISSING_IOU = 0.3
RUN_VAL_COUNT = 16  # A run needs validation images. Their labels stay intact, and are not scored.


class InjectedError(NamedTuple):
    kind: str
    path: str
    box: np.ndarray  # the deleted box, or the corrupted annotation's


def enlarge_box(box: np.ndarray, size: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
    """Return `box` enlarged to an IoU in `LOOSE_IOU_RANGE`; None if the image is too small."""
    margins = rng.uniform(0, MAX_MARGIN, (MAX_ATTEMPTS, 4)) * np.tile(box[2:] - box[:2], 2)
    boxes = (box + margins * (-1, -1, 1, 1)).clip(0, np.tile(size, 2))
    ious = compute_box_areas(box[None]) / compute_box_areas(boxes)
    return next(iter(boxes[(ious >= LOOSE_IOU_RANGE[0]) & (ious <= LOOSE_IOU_RANGE[1])]), None)


def corrupt_labels(images: ImageSet, seed: int) -> tuple[ImageSet, list[InjectedError]]:
    """Return `images` with `CORRUPTED_FRACTION` of the boxes corrupted, and those errors."""
    rng, box_images = np.random.default_rng(seed), images.box_images
    boxes, labels = images.boxes.copy(), images.labels.copy()
    is_kept, class_count = np.ones(len(boxes), bool), len(images.classes)
    rows = rng.permutation(np.flatnonzero(~images.difficult))
    errors: list[InjectedError] = []
    for row in rows:
        if len(errors) == round(CORRUPTED_FRACTION * len(rows)):
            break
        kind = KINDS[len(errors) % len(KINDS)]
        if kind == 'missing':
            is_kept[row] = False
        elif kind == 'wrong_class':
            labels[row] = (labels[row] + rng.integers(1, class_count)) % class_count
        elif (box := enlarge_box(boxes[row], images.sizes[box_images[row]], rng)) is None:
            continue
        else:
            boxes[row] = box
        errors.append(InjectedError(kind, images.paths[box_images[row]], boxes[row]))
    corrupted = replace(
        images,
        offsets=compute_offsets(np.bincount(box_images[is_kept], minlength=len(images))),
        boxes=boxes[is_kept],
        labels=labels[is_kept],
        areas=compute_box_areas(boxes[is_kept]),
        crowd=images.crowd[is_kept],
        difficult=images.difficult[is_kept],
    )
    return corrupted, errors


def load_images(data_section: dict, is_tuning: bool) -> tuple[ImageSet, ImageSet]:
    """Return the images to corrupt, and other images that validate the run."""
    data = load_data({**data_section, 'split': None}, ['labeled', 'val'])
    order = np.random.default_rng(0).permutation(len(data.labeled))
    images = data.labeled.select(order[-len(data.val) :]) if is_tuning else data.val
    return images, data.labeled.select(order[:RUN_VAL_COUNT])


def matches_error(finding: Finding, error: InjectedError) -> bool:
    if finding.image != error.path or (finding.kind == 'missing') != (error.kind == 'missing'):
        return False
    iou = compute_ious(np.array([finding.box or finding.suggested_box]), error.box[None]).item()
    return iou >= (MIN_MISSING_IOU if error.kind == 'missing' else 0.99)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_arguments(parser, 'audit')
    parser.add_argument('--count', type=int, help='use only this many images')


def run_benchmark(args: argparse.Namespace) -> None:
    protocol = load_protocol(args.dataset, args.data_root)
    images, val = load_images(protocol['data'], args.tuning)
    images = images.select(np.sort(np.random.default_rng(0).permutation(len(images))[: args.count]))
    name = f'{args.dataset}{"-tuning" * args.tuning}-{len(images)}-{args.steps}'
    lines, precisions = [], []
    for fold in args.folds:
        corrupted, errors = corrupt_labels(images, fold)
        run = args.work_dir / name / f'fold{fold}'
        train_on_labels(corrupted, val, protocol, fold, args.steps, run)
        findings = audit_labels(run, run / 'audit', count=2 * len(errors)).findings
        top_findings = [finding for finding in findings if finding.part == 'labeled'][: len(errors)]
        is_found = np.array(
            [any(matches_error(item, error) for item in top_findings) for error in errors]
        )
        kinds = np.array([error.kind for error in errors])
        cells = [f'{is_found[kinds == kind].sum()} of {(kinds == kind).sum()}' for kind in KINDS]
        precisions.append(is_found.mean())
        lines.append(f'| {fold} | {precisions[-1]:.0%} | {" | ".join(cells)} |')
    print(
        f'{name}\n| Fold | Injected in the top tenth | {" | ".join(KINDS)} |',
        '|---' * 5 + '|',
        sep='\n',
    )
    print(*lines, f'Mean: {np.mean(precisions):.1%}', sep='\n')
