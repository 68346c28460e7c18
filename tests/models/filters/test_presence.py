"""`PresenceFilter` against a pure-Python reference implementation."""

import math
import random
from functools import partial

import pytest
import torch

from mmssod.data.load import load_data
from mmssod.models.component import DetectorInfo
from mmssod.models.filters import PresenceFilter
from tests.models.filters.helpers import apply_filter, make_random_images
from tests.models.helpers import build_perturbed_model, make_step

NUM_CLASSES = 3


def build_filter(**options):
    box_filter = PresenceFilter(**options)
    box_filter.setup(DetectorInfo(NUM_CLASSES, None))
    return box_filter


def get_score_at_quota(scores, quota):
    rank = math.floor(quota + 0.5)
    return math.inf if not rank else sorted([*scores, *[0] * rank], reverse=True)[rank - 1]


class ReferencePresenceFilter:
    def __init__(self, window, floor):
        self.window, self.floor = window, floor
        self.labeled, self.top_scores, self.ratios = [], [], []

    def __call__(self, labeled, images):
        self.labeled += [[label for label, _ in image] for image in labeled]
        top_scores = [
            {c: max(s for k, s in image if k == c) for c, score in image if score > self.floor}
            for image in images
        ]
        self.top_scores = (self.top_scores + top_scores)[-self.window :]
        scale = len(self.top_scores) / len(self.labeled)
        thresholds = [
            get_score_at_quota(
                [top_score[c] for top_score in self.top_scores if c in top_score],
                scale * sum(c in image for image in self.labeled),
            )
            for c in range(NUM_CLASSES)
        ]
        # Each box's score divided by its class's top score, if that class is present.
        ratios = [
            [
                s / top_score[c] if s > self.floor and top_score[c] >= thresholds[c] else 0
                for c, s in image
            ]
            for image, top_score in zip(images, top_scores)
        ]
        self.ratios = (self.ratios + ratios)[-self.window :]
        min_ratio = get_score_at_quota(
            [ratio for image in self.ratios for ratio in image if 0 < ratio < 1],
            scale * sum(len(image) - len(set(image)) for image in self.labeled),
        )
        return [[r == 1 or (r > 0 and r >= min_ratio) for r in image] for image in ratios]


@pytest.mark.parametrize('max_boxes', [0, 1, 9])
@pytest.mark.parametrize('window', [4, 15])
def test_presence_filter_matches_reference(max_boxes, window):
    rng, kept = random.Random(0), []
    box_filter, reference = (
        build_filter(window=window, floor=0.2),
        ReferencePresenceFilter(window, 0.2),
    )

    make_images = partial(make_random_images, rng, rng.random)

    for step in range(25):
        annotated = make_images(3, 3, [0, 0, 1]) if step % 3 < 2 else []  # never class 2
        batch = make_images(rng.randint(1, 4), max_boxes, [0, 1, 2])
        masks = apply_filter(box_filter, annotated, batch)
        assert masks == reference(annotated, batch), step
        kept += [flag for mask in masks for flag in mask]
    assert not max_boxes or 0 < sum(kept) < len(kept)


def test_crowded_labeled_image_does_not_inflate_class_presence():
    labeled = [[(0, 1.0)] * 6, [(1, 1.0)]]
    detections = [[(0, 0.9), (1, 0.3)], [(1, 0.8), (0, 0.7)]]
    assert apply_filter(build_filter(), labeled, detections) == [[True, False], [True, False]]


def test_box_count_matches_annotations_in_dense_scenes():
    scores = torch.linspace(0.6, 0.21, 160).view(80, 2).T.tolist()
    masks = apply_filter(
        build_filter(), [[(0, 1.0)] * 50], [[(0, s) for s in image] for image in scores]
    )
    assert sum(map(sum, masks)) == 100


def test_scores_below_floor_are_rejected_despite_quota():
    assert apply_filter(build_filter(), [[(0, 1.0)]], [[(0, 0.9)], [(0, 0.15)]]) == [
        [True],
        [False],
    ]


def test_annotation_counts_include_cropped_boxes(shapes):
    cfg, model = build_perturbed_model('recommended', shapes)
    cfg.views.labeled.pipeline[-1].factor = (4, 4)
    step, presence = make_step(cfg, model, 'many'), model.filters['cls']['presence']
    step.pseudo('weak', 'cls')
    num_annotations = load_data(cfg.data).labeled.offsets[2]
    assert step.annotations().valid.sum() < num_annotations
    assert presence.best.annotated[:-1].sum() + presence.further.annotated[0] == num_annotations
