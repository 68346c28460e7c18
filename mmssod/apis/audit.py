"""Ranking the probable errors in a run's labels."""

import heapq
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast

import cv2
import numpy as np

from mmssod.apis._curation_setup import check_output_overlap, load_run, show_progress
from mmssod.curation.encoder import PatchEncoder
from mmssod.curation.findings import (
    FINDINGS_FILE,
    PAGE_FILE,
    AuditWriter,
    Finding,
    draw_finding,
    iter_findings,
)
from mmssod.curation.patch_probes import FOLD_COUNT, OutOfFoldProbe, compute_class_coverage
from mmssod.data.files import PathLike
from mmssod.data.formats.writers import open_writer
from mmssod.data.image_set import ImageSet
from mmssod.data.images import read_image
from mmssod.data.problems import format_count
from mmssod.engine.detector import Detector
from mmssod.engine.validation import scale_to_annotations
from mmssod.utils.signals import exit_on_termination
from mmssod.utils.validation import validate_integer

GRID_SIDE_RANGE = (18, 36)
DEFAULT_COUNT_FRACTION, DEFAULT_COUNT_RANGE = 0.1, (20, 1000)
MIN_CLASS_IMAGES = 2  # in the other folds


@dataclass(frozen=True)
class AuditResult:
    """The findings, by decreasing score."""

    output: str
    findings: list[Finding]
    image_count: int
    box_count: int

    def __str__(self) -> str:
        counts = Counter(finding.kind.replace('_', ' ') for finding in self.findings)
        kind_summary = (
            ', '.join(f'{count:,} {kind}' for kind, count in counts.most_common()) or 'none'
        )
        return (
            f'Audited {format_count(self.box_count, "box", "boxes")} in {self.image_count:,} '
            f'images. Findings to review: {kind_summary}.\n'
            f'Wrote {os.path.join(self.output, PAGE_FILE)} and {FINDINGS_FILE}.'
        )


def audit_labels(
    source: PathLike | Detector,
    output: PathLike = 'audit',
    *,
    count: int | None = None,
    encoder: str | None = None,
    data_root: PathLike | None = None,
    **detector_options: Any,
) -> AuditResult:
    """Rank the missing, wrong-class and loose annotations of a run's labeled and validation images.

    Args:
        source: A run directory, a checkpoint or its loaded detector.
        output: The directory to create. Only an unmodified earlier output is replaced.
        count: The most findings to keep; by default a tenth of the boxes, from 20 to 1,000.
        encoder: The name of a `PatchEncoder`.
        data_root: Overrides the run's `data.root`.
        detector_options: `config`, `model` and `device`, as for `mmssod.load`.
    """
    if count is not None:
        validate_integer('count (-n)', count)
    output = os.path.expanduser(output)
    detector, data = load_run(source, data_root, **detector_options)
    parts = dict(labeled=data.labeled, val=data.val)
    check_output_overlap(output, chain(data.labeled.paths, data.val.paths))
    box_count = len(data.labeled.boxes) + len(data.val.boxes)
    count = count or int(np.clip(DEFAULT_COUNT_FRACTION * box_count, *DEFAULT_COUNT_RANGE))
    patch_encoder = PatchEncoder(
        encoder, data.labeled, GRID_SIDE_RANGE, detector.device, detector.intensity_range
    )
    with exit_on_termination(), open_writer(AuditWriter, output, data.classes, os.sep) as writer:
        results = _iter_all_findings(parts, detector, patch_encoder)
        top_results = heapq.nlargest(count, results, key=lambda result: result[0].score)
        for finding, images, index in top_results:
            image = read_image(finding.image, detector.intensity_range)
            # The annotations may have been made on a resized copy of the file.
            image = cv2.resize(image, images.sizes[index].tolist())
            crop = draw_finding(finding, image, images.boxes[images.get_rows(index)])
            cast(AuditWriter, writer).add_finding(finding, crop)
    findings = [finding for finding, _, _ in top_results]
    return AuditResult(output, findings, len(data.labeled) + len(data.val), box_count)


def _iter_all_findings(
    parts: Mapping[str, ImageSet], detector: Detector, encoder: PatchEncoder
) -> Iterator[tuple[Finding, ImageSet, int]]:
    """Yield each finding with its part's images and its index among them."""
    probe, class_image_counts = OutOfFoldProbe(), np.zeros((FOLD_COUNT, len(detector.classes)), int)
    for part, images in parts.items():
        for index in show_progress(range(len(images)), f'Encoding ({part})'):
            patches, fold = encoder.read_patches(images.paths[index]), index % FOLD_COUNT
            probe.add(fold, patches, compute_class_coverage(images, index, patches.shape[:2]))
            class_image_counts[fold, np.unique(images.labels[images.get_rows(index)])] += 1
    is_class_known = class_image_counts.sum(0) - class_image_counts >= MIN_CLASS_IMAGES
    for part, images in parts.items():
        with closing(detector.detect_files(images.paths)) as results:
            for index, size, detections in show_progress(
                results, f'Auditing ({part})', len(images)
            ):
                fold = index % FOLD_COUNT
                detections = scale_to_annotations(images, index, size, detections)
                score_maps = probe.predict(fold, encoder.read_patches(images.paths[index]))
                findings = iter_findings(
                    images, index, part, score_maps, detections, is_class_known[fold]
                )
                yield from ((finding, images, index) for finding in findings)
