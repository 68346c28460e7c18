"""Precision, recall and localization error of pseudo boxes against the withheld ground truth."""

from collections import Counter, defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from torch import Tensor, nn

from mmssod.data.image_set import ImageSet
from mmssod.data.load import load_withheld_truth
from mmssod.engine.runner.runner import SemiRunner
from mmssod.models import Boxes, Step
from mmssod.structures import box_ops

MIN_IOU = 0.5


def count_matches(
    xyxy: Tensor, labels: Tensor, ground_truth: ImageSet, image_index: int
) -> Counter:
    """Greedily match one image's pseudo boxes to ground-truth boxes, each at most once.

    A pseudo box on a difficult or crowd object is neither a true nor a false positive.

    Args:
        xyxy: (N, 4) boxes in original image coordinates, sorted by descending score.
        labels: (N,) class indices.
        ground_truth: the annotated images.
        image_index: the image's index in `ground_truth`.

    Returns:
        The counts `images`, `objects`, `true_positives` and `false_positives`, and `error_sum`,
        the total box error of the true positives.
    """
    rows = ground_truth.get_rows(image_index)
    gt_boxes = torch.from_numpy(ground_truth.boxes[rows]).float()
    is_ignored = ground_truth.difficult[rows] | ground_truth.crowd[rows]
    is_same_class = labels.numpy()[:, None] == ground_truth.labels[rows]
    ious = box_ops.pairwise_iou(xyxy, gt_boxes).numpy() * is_same_class
    counts: Any = Counter(images=1, objects=int((~is_ignored).sum()))
    is_unmatched = ~is_ignored
    for box, box_ious in zip(xyxy, ious):
        if (box_ious * is_unmatched).max(initial=0) >= MIN_IOU:
            gt_index = np.argmax(box_ious * is_unmatched)
            is_unmatched[gt_index] = False
            gt_box = gt_boxes[gt_index]
            error = (box - gt_box).abs() / box_ops.get_coordinate_scales(gt_box)
            counts.update(true_positives=1, error_sum=error.mean().item())
        elif (box_ious * is_ignored).max(initial=0) < MIN_IOU:
            counts.update(false_positives=1)
    return counts


def compute_quality_metrics(counts: Counter) -> dict[str, float | None]:
    """Return boxes per image, precision, recall and box error; None where undefined.

    `box_error` is the true positives' mean edge offset, relative to the ground-truth box size.
    """
    box_count = counts['true_positives'] + counts['false_positives']
    fractions = dict(
        boxes=(box_count, counts['images']),
        precision=(counts['true_positives'], box_count),
        recall=(counts['true_positives'], counts['objects']),
        box_error=(counts['error_sum'], counts['true_positives']),
    )
    return {
        name: round(numerator / denominator, 4) if denominator else None
        for name, (numerator, denominator) in fractions.items()
    }


@HOOKS.register_module()
class PseudoLabelQuality(Hook):
    """Adds a 'pseudo_labels' history record for each filter set every `interval` steps.

    A forward hook on each set's last filter captures the boxes that training uses.
    """

    def __init__(self, interval: int = 100) -> None:
        self.interval = interval
        self._counts: dict[str, Counter] = defaultdict(Counter)
        self._pseudo_boxes: dict[str, Boxes] = {}

    def before_train(self, runner: SemiRunner) -> None:
        self._ground_truth = load_withheld_truth(runner.cfg.data)
        self._path_to_index = {path: index for index, path in enumerate(self._ground_truth.paths)}
        for name, filters in runner.model.filters.items():
            for last_filter in list(filters.children())[-1:]:
                last_filter.register_forward_hook(partial(self._capture_boxes, name))

    def _capture_boxes(
        self, name: str, module: nn.Module, inputs: tuple[Step, Boxes], mask: Tensor
    ) -> None:
        step, boxes = inputs
        xyxy = box_ops.transform_boxes(boxes.xyxy, step.views['weak'].inverses[:, None])
        cpu_boxes = Boxes(xyxy.cpu(), boxes.labels.cpu(), boxes.scores.cpu(), boxes.valid.cpu())
        # With gradient accumulation, `after_train_iter` receives only the step's first batch.
        self._pseudo_boxes.setdefault(name, cpu_boxes.where(mask.cpu()))

    def after_train_iter(
        self, runner: SemiRunner, batch_idx: int, data_batch: dict, outputs: dict
    ) -> None:
        for name, boxes in self._pseudo_boxes.items():
            for index, path in enumerate(data_batch['unlabeled']):
                order = boxes.scores[index].argsort(descending=True)
                order = order[boxes.valid[index, order]]
                xyxy, labels = boxes.xyxy[index, order], boxes.labels[index, order]
                self._counts[name].update(
                    count_matches(xyxy, labels, self._ground_truth, self._path_to_index[path])
                )
        self._pseudo_boxes.clear()

    def after_step(self, runner: SemiRunner) -> None:
        if runner.iter % self.interval == 0 or runner.iter == runner.max_iters:
            for name, counts in self._counts.items():
                metrics = compute_quality_metrics(counts)
                runner.run_directory.append_record(
                    'pseudo_labels', runner.iter, set=name, **metrics
                )
                runner.logger.info(f"Step {runner.iter}: filter set '{name}' has {metrics}")
            self._counts.clear()
