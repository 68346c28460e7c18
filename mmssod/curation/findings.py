"""The findings of a label audit, and their output directory."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Literal

import numpy as np
import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image
from torch import Tensor

from mmssod.curation.label_errors import (
    ScoredBoxes,
    score_loose_boxes,
    score_missing_boxes,
    score_wrong_classes,
)
from mmssod.curation.patch_probes import compute_class_coverage, get_normalized_boxes
from mmssod.data.detections import Detections
from mmssod.data.formats.writers import Writer, escape_path
from mmssod.data.image_set import ImageSet
from mmssod.visualization.drawing import draw_boxes

Box = tuple[float, ...]
Kind = Literal['missing', 'wrong_class', 'loose']
PAGE_FILE, FINDINGS_FILE = 'index.html', 'findings.json'
MIN_SCORE = 0.01
CROP_SIDE, CROP_MARGIN, MIN_CROP_MARGIN = 400, 0.3, 16  # pixels, fraction of the box, pixels
RED, GREEN, WHITE = (255, 70, 70), (40, 230, 90), (255, 255, 255)


@dataclass(frozen=True)
class Finding:
    """A probable label error. Boxes are x1, y1, x2, y2 in pixels."""

    kind: Kind
    score: float  # from 0 to 1
    image: str
    part: str  # 'labeled' or 'val'
    name: str | None  # the annotation's class; None if it is missing
    box: Box | None
    suggested_name: str
    suggested_box: Box


def iter_findings(
    images: ImageSet,
    index: int,
    part: str,
    score_maps: Tensor,
    detections: Detections,
    is_class_known: np.ndarray,
) -> Iterator[Finding]:
    """Yield the findings in one image, at most one per annotation, except crowd and difficult ones.

    Args:
        images: Annotated images, of which `index` is audited.
        part: The name of `images`.
        score_maps: (classes, rows, columns) from `OutOfFoldProbe.predict`.
        detections: The run's detections in the image.
        is_class_known: (classes,), whether `score_maps` were fitted to enough class examples.
    """
    rows, size = images.get_rows(index), np.tile(images.sizes[index], 2)
    boxes, labels = get_normalized_boxes(images, index), torch.tensor(images.labels[rows])
    coverage = compute_class_coverage(images, index, score_maps.shape[1:])
    detected_boxes = ScoredBoxes(
        torch.tensor(detections.boxes / size).float(),
        torch.tensor(detections.labels),
        torch.tensor(detections.scores).float(),
    )

    def make_finding(kind: Kind, suggestions: ScoredBoxes, row: int) -> Finding:
        is_annotated = kind != 'missing'
        return Finding(
            kind,
            round(float(suggestions.scores[row]), 6),
            images.paths[index],
            part,
            images.classes[labels[row]] if is_annotated else None,
            tuple(images.boxes[rows][row].round(2).tolist()) if is_annotated else None,
            images.classes[suggestions.labels[row]],
            tuple((suggestions.boxes[row].numpy() * size).round(2).tolist()),
        )

    missing_boxes = score_missing_boxes(score_maps, coverage, boxes, detected_boxes)
    for row in np.flatnonzero(missing_boxes.scores.numpy() >= MIN_SCORE).tolist():
        yield make_finding('missing', missing_boxes, row)
    suggestions: dict[Kind, ScoredBoxes] = {
        'loose': score_loose_boxes(score_maps, boxes, labels, detected_boxes)
    }
    if len(images.classes) > 1:
        suggestions['wrong_class'] = score_wrong_classes(
            score_maps, coverage, boxes, labels, detected_boxes
        )
    is_audited = is_class_known[images.labels[rows]] & ~images.crowd[rows] & ~images.difficult[rows]
    for row in np.flatnonzero(is_audited).tolist():
        findings = [make_finding(kind, suggestion, row) for kind, suggestion in suggestions.items()]
        if (top_finding := max(findings, key=lambda finding: finding.score)).score >= MIN_SCORE:
            yield top_finding


def draw_finding(finding: Finding, image: np.ndarray, annotations: np.ndarray) -> Image.Image:
    """Draw a finding on a crop of its BGR `image`, with the image's (N, 4) `annotations`."""
    box = np.array(finding.box or finding.suggested_box)
    margin = max(CROP_MARGIN * (box[2:] - box[:2]).max(), MIN_CROP_MARGIN)
    x1, y1, x2, y2 = (box + (-margin, -margin, margin, margin)).clip(0).astype(int)
    overlays = [(annotation, '', WHITE) for annotation in annotations]
    if finding.kind != 'wrong_class':
        caption = '' if finding.box else finding.suggested_name
        overlays.append((finding.suggested_box, caption, GREEN))
    if finding.box:
        overlays.append((finding.box, str(finding.name), RED))
    boxes, captions, colors = zip(*overlays)
    crop_boxes = np.array(boxes) - (x1, y1, x1, y1)
    return draw_boxes(image[y1:y2, x1:x2], crop_boxes, captions, colors, CROP_SIDE)


class AuditWriter(Writer):
    """Writes a page, a JSON list and crops. As a `Writer`, it never replaces a user's files."""

    def start(self) -> None:
        self.output.mkdir()
        self._entries: list[dict] = []

    def add_finding(self, finding: Finding, crop: Image.Image) -> None:
        """Add the finding of the next rank."""
        rank = len(self._entries) + 1
        name = f'crops/{rank:04d}-{finding.kind}.jpg'
        (self.output / name).parent.mkdir(exist_ok=True)
        crop.save(self.output / name, quality=90)
        entry = dict(rank=rank, **asdict(finding), crop=name)
        self._entries.append(dict(entry, image=escape_path(finding.image)))

    def finish(self) -> None:
        json.dump(self._entries, self._open(self.output / FINDINGS_FILE), indent=1)
        environment = Environment(
            loader=PackageLoader('mmssod.curation', ''), autoescape=True, undefined=StrictUndefined
        )
        page = environment.get_template('audit.html').render(findings=self._entries)
        self._open(self.output / PAGE_FILE).write(page)
