"""Inputs and a reference implementation for the adaptive-threshold filters."""

import math
from types import SimpleNamespace

import torch

from mmssod.models.component import DetectorInfo
from mmssod.models.filters import SelfThresholdFilter
from tests.models.helpers import make_boxes


def make_random_images(rng, sample_score, num_images, max_boxes, classes):
    """Return one list of up to `max_boxes` random (label, score) pairs per image."""
    return [
        [(rng.choice(classes), sample_score()) for _ in range(rng.randint(0, max_boxes))]
        for _ in range(num_images)
    ]


def make_unit_boxes(images):
    """Build `Boxes` from one list of (label, score) per image."""
    scene = [[((0, 0, 1, 1), *box) for box in image] for image in images]
    return make_boxes(scene, torch.ones(len(images), 2))


def apply_filter(box_filter, labeled, unlabeled):
    views = dict(labeled=None) if labeled else {}
    step = SimpleNamespace(views=views, original_annotations=lambda: make_unit_boxes(labeled))
    mask = box_filter(step, make_unit_boxes(unlabeled))
    return [row[: len(image)] for row, image in zip(mask.tolist(), unlabeled)]


def build_self_threshold_filter(**options):
    box_filter = SelfThresholdFilter(**options)
    box_filter.setup(DetectorInfo(4, None))
    return box_filter


def compute_reference_masks(labeled, recent, images, share):
    thresholds = []
    for c in range(4):
        n_c = sum(label == c for image in labeled for label, _ in image) / len(labeled)
        scores = sorted((s for image in recent for k, s in image if k == c), reverse=True)
        rank = math.floor(share * len(recent) * n_c + 0.5)
        thresholds.append(math.inf if not rank else scores[rank - 1] if rank <= len(scores) else 0)
    return [[s >= thresholds[k] and s > 0.05 for k, s in image] for image in images]
