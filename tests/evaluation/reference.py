"""Random ground truth and detections, and reference evaluators."""

import contextlib
import io

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmssod.data.detections import Detections
from mmssod.data.image_set import ImageSet, PackedPaths, compute_offsets


def make_image_set(boxes, labels, counts, classes=('a', 'b'), **columns):
    boxes = np.array(boxes, float).reshape(-1, 4)
    defaults = dict(
        ids=np.arange(len(counts)),
        areas=(boxes[:, 2:] - boxes[:, :2]).prod(1),
        crowd=np.zeros(len(boxes), bool),
        difficult=np.zeros(len(boxes), bool),
    )
    return ImageSet(
        paths=PackedPaths(f'{index}.jpg' for index in range(len(counts))),
        sizes=np.full((len(counts), 2), 640),
        offsets=compute_offsets(counts),
        classes=classes,
        boxes=boxes,
        labels=np.array(labels, np.int64),
        **defaults | {name: np.array(column) for name, column in columns.items()},
    )


def make_detections(*rows):
    """Build `Detections` from (image index, label, score, box) rows."""
    table = np.array([[*row[:3], *row[3]] for row in rows], float).reshape(-1, 7)
    return Detections(table[:, 0].astype(int), table[:, 3:], table[:, 2], table[:, 1].astype(int))


def make_random_scene(
    seed, images=6, objects=6, detections_per_image=25, classes=3, grid=8, tied_scores=False
):
    """Return ground truth and detections on a coarse grid, so IoU ties are frequent."""
    rng = np.random.RandomState(seed)

    def sample_boxes(count):
        corners = rng.randint(0, 40 // grid + 1, (count, 2)) * grid
        sides = rng.choice([16, 32, 40, 80, 96, 120], (count, 1))
        return np.hstack([corners, corners + sides + rng.randint(0, 2, (count, 2)) * grid])

    counts = rng.randint(0, objects + 1, images)
    counts[0] += 1
    gt_boxes = sample_boxes(counts.sum())
    truth = make_image_set(
        gt_boxes,
        rng.randint(0, classes, counts.sum()),
        counts,
        tuple(f'class {label}' for label in range(classes + 1)),
        ids=rng.permutation(images) * 3,
        areas=(gt_boxes[:, 2:] - gt_boxes[:, :2]).prod(1) / rng.choice([1, 2], counts.sum()),
        crowd=rng.rand(counts.sum()) < 0.15,
        difficult=rng.rand(counts.sum()) < 0.15,
    )
    source_rows = rng.randint(0, counts.sum(), images * detections_per_image // 3)
    random_count = images * detections_per_image - len(source_rows)
    jitter = rng.randint(-1, 2, (len(source_rows), 4)) * rng.choice(
        [0, 1, 4], (len(source_rows), 1)
    )
    scores = (
        rng.rand(images * detections_per_image)
        + np.r_[np.full(len(source_rows), 0.3), np.zeros(random_count)]
    )
    return truth, Detections(
        np.r_[truth.box_images[source_rows], rng.randint(0, images, random_count)],
        np.vstack([gt_boxes[source_rows] + jitter, sample_boxes(random_count)]).astype(np.float32),
        (scores.round(1) if tied_scores else scores) / 1.3,
        np.r_[truth.labels[source_rows], rng.randint(0, classes + 1, random_count)],
    )


def evaluate_with_pycocotools(truth, detections, crowd, max_detections=100):
    def to_xywh(box):
        return [float(value) for value in (*box[:2], *(box[2:] - box[:2]))]

    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = dict(
            info={},
            images=[dict(id=int(id_)) for id_ in truth.ids],
            categories=[dict(id=label) for label in range(len(truth.classes))],
            annotations=[
                dict(
                    id=row + 1,
                    image_id=int(truth.ids[image]),
                    category_id=int(truth.labels[row]),
                    bbox=to_xywh(truth.boxes[row]),
                    area=truth.areas[row],
                    iscrowd=int(crowd[row]),
                )
                for row, image in enumerate(truth.box_images)
            ],
        )
        coco.createIndex()
        results = [
            dict(
                image_id=int(truth.ids[image]),
                category_id=int(label),
                bbox=to_xywh(box),
                score=score,
            )
            for image, label, box, score in zip(
                detections.images, detections.labels, detections.boxes, detections.scores
            )
        ]
        evaluation = COCOeval(coco, coco.loadRes(results), 'bbox')
        evaluation.params.maxDets = [max_detections]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation.eval['precision'][..., 0], evaluation.eval['recall'][..., 0]


def compute_reference_voc_ap(truth, detections, label, threshold, interpolation):
    """Compute VOC AP one detection at a time, in VOC's 1-based inclusive coordinates."""

    def compute_iou(a, b):
        a, b = (np.array(box, float) + [1, 1, 0, 0] for box in (a, b))
        width = max(0, min(a[2], b[2]) - max(a[0], b[0]) + 1)
        height = max(0, min(a[3], b[3]) - max(a[1], b[1]) + 1)
        area_a, area_b = ((box[2] - box[0] + 1) * (box[3] - box[1] + 1) for box in (a, b))
        return width * height / (area_a + area_b - width * height)

    difficult = truth.difficult | truth.crowd
    gt_count = ((truth.labels == label) & ~difficult).sum()
    if not gt_count:
        return None
    matched, false_positives, curve = set(), 0, []
    for row in sorted(
        np.flatnonzero(detections.labels == label), key=lambda row: -detections.scores[row]
    ):
        candidates = np.flatnonzero(
            (truth.box_images == detections.images[row]) & (truth.labels == label)
        )
        ious = [
            compute_iou(detections.boxes[row], truth.boxes[candidate]) for candidate in candidates
        ]
        best = candidates[np.argmax(ious)] if ious and max(ious) > threshold else None
        if best is not None and difficult[best]:
            continue
        if best is None or best in matched:
            false_positives += 1
        else:
            matched.add(best)
        curve.append((len(matched) / gt_count, len(matched) / (len(matched) + false_positives)))

    def interpolate_precision(min_recall):
        return max((precision for recall, precision in curve if recall >= min_recall), default=0)

    if interpolation == '11point':
        return np.mean([interpolate_precision(recall) for recall in np.arange(0, 1.1, 0.1)])
    return (
        sum(interpolate_precision(count / gt_count) for count in range(1, gt_count + 1)) / gt_count
    )
