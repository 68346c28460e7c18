"""Thumbnails of images, and the boxes that the page overlays on them."""

import base64
import io
import os
from dataclasses import dataclass

import numpy as np

from mmssod.data.images import read_image
from mmssod.evaluation.error_analysis import ERROR_KINDS, ErrorAnalysis
from mmssod.report.teacher import FilteredImage
from mmssod.visualization.drawing import draw_boxes

THUMBNAIL_LONG_SIDE = 480
MAX_REJECTED_BOXES = 4


@dataclass(frozen=True)
class OverlayBox:
    # A pseudo-label is 'kept' by every set, 'partly' by some, or 'rejected' by all. A detection
    # is 'correct' or 'wrong', and an annotation without a correct one is 'unmatched'.
    status: str
    caption: str
    tooltip: str
    xywh: list[float]  # in percent of the image's size


@dataclass(frozen=True)
class Thumbnail:
    name: str
    data_url: str
    aspect_ratio: float  # height over width
    boxes: list[OverlayBox]  # in drawing order
    counts: dict[str, int]  # by status, including the boxes that are not drawn


def _encode_data_url(pixels: np.ndarray) -> str:
    # Unlike `Image.thumbnail`, `draw_boxes` never rounds the side of a thin image to zero.
    long_side, buffer = min(THUMBNAIL_LONG_SIDE, max(pixels.shape[:2])), io.BytesIO()
    draw_boxes(pixels, np.zeros((0, 4)), [], [], long_side).save(buffer, 'JPEG', quality=80)
    return 'data:image/jpeg;base64,' + base64.b64encode(buffer.getvalue()).decode()


def _to_percent_xywh(boxes: np.ndarray, size: np.ndarray | tuple[int, ...]) -> list[list[float]]:
    xyxy = 100 * boxes.astype(float) / np.tile(size, 2)
    return np.hstack([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]]).round(1).tolist()


def _get_first_occurrence_mask(labels: np.ndarray) -> np.ndarray:
    """Return a mask of each label's first occurrence. A caption on every box hides the image."""
    return np.isin(np.arange(len(labels)), np.unique(labels, return_index=True)[1])


def make_error_thumbnail(errors: ErrorAnalysis, index: int) -> Thumbnail:
    """Return the validation image at `index`, with its detections and unmatched annotations."""
    truth, is_in_image = errors.truth, errors.detections.images == index
    pixels, size = read_image(truth.paths[index]), truth.sizes[index]
    detections, kinds = errors.detections[is_in_image], errors.kinds[is_in_image]
    xywh = _to_percent_xywh(detections.boxes, size)
    boxes = [OverlayBox('correct', '', '', xywh[row]) for row in np.flatnonzero(kinds == 'correct')]
    gt_rows = np.flatnonzero((truth.box_images == index) & errors.gt_valid & ~errors.is_matched)
    gt_labels = truth.labels[gt_rows]
    for box, label, has_caption in zip(
        _to_percent_xywh(truth.boxes[gt_rows], size),
        gt_labels,
        _get_first_occurrence_mask(gt_labels),
    ):
        caption = truth.classes[label] if has_caption else ''
        boxes.append(OverlayBox('unmatched', caption, 'annotation', box))
    rows = np.flatnonzero(np.isin(kinds, ERROR_KINDS))
    for row, has_caption in zip(rows, _get_first_occurrence_mask(detections.labels[rows])):
        text = f'{truth.classes[detections.labels[row]]} {detections.scores[row]:.2f}'
        caption = text if has_caption else ''
        boxes.append(OverlayBox('wrong', caption, f'{kinds[row]} error', xywh[row]))
    return Thumbnail(
        os.path.basename(truth.paths[index]),
        _encode_data_url(pixels),
        pixels.shape[0] / pixels.shape[1],
        boxes,
        {
            'correct': int((kinds == 'correct').sum()),
            **{
                'wrong class' if kind == 'class' else kind: int(counts[index])
                for kind, counts in errors.count_errors(by_image=True).items()
            },
        },
    )


def make_thumbnail(image: FilteredImage, classes: tuple[str, ...]) -> Thumbnail:
    pixels, detections = read_image(image.path), image.boxes
    xywh = _to_percent_xywh(detections.boxes, pixels.shape[1::-1])
    boxes: dict[str, list[OverlayBox]] = {'kept': [], 'partly': [], 'rejected': []}
    for row in np.argsort(detections.scores):
        reasons = {name: column[row] for name, column in image.rejected_by.items()}
        accepting_sets = [name for name, reason in reasons.items() if not reason]
        status = (
            'kept'
            if len(accepting_sets) == len(reasons)
            else 'partly'
            if accepting_sets
            else 'rejected'
        )
        tooltip = '; '.join(
            f'{name}: fails {reason}' if reason else f'{name}: kept'
            for name, reason in reasons.items()
        )
        caption = f'{classes[detections.labels[row]]} {detections.scores[row]:.2f}'
        if status == 'partly':
            caption += f' ({", ".join(accepting_sets)})'
        boxes[status].append(OverlayBox(status, caption, tooltip, xywh[row]))
    return Thumbnail(
        os.path.basename(image.path),
        _encode_data_url(pixels),
        pixels.shape[0] / pixels.shape[1],
        [*boxes['rejected'][-MAX_REJECTED_BOXES:], *boxes['partly'], *boxes['kept']],
        {status: len(group) for status, group in boxes.items()},
    )
