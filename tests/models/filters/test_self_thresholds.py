"""`SelfThresholdFilter` against a pure-Python reference implementation."""

import random
from functools import partial

import pytest
import torch

from mmssod.models.filters import self_thresholds
from tests.models.filters.helpers import (
    apply_filter,
    build_self_threshold_filter,
    compute_reference_masks,
    make_random_images,
)


@pytest.mark.parametrize('max_boxes', [0, 1, 12])
@pytest.mark.parametrize(('share', 'window'), [(1, 10), (0.2, 25), (1, 2)])
def test_self_threshold_filter_matches_reference(max_boxes, share, window):
    rng, box_filter = random.Random(0), build_self_threshold_filter(share=share, window=window)
    labeled, seen, kept = [], [], []

    make_images = partial(make_random_images, rng, lambda: rng.randint(1, 128) / 128)

    for step in range(20):
        # Class 3 is never annotated, class 2 never detected, and some steps have no labeled image.
        annotated = make_images(2, 5, [0, 0, 0, 1, 2]) if step % 3 < 2 else []
        batch = make_images(rng.randint(1, 4), max_boxes, [0, 1, 3])
        labeled, seen = labeled + annotated, seen + batch
        masks = apply_filter(box_filter, annotated, batch)
        assert masks == compute_reference_masks(labeled, seen[-window:], batch, share), step
        kept += [flag for mask in masks for flag in mask]
    assert not max_boxes or 0 < sum(kept) < len(kept)


def test_dense_scenes_shorten_the_window(monkeypatch):
    monkeypatch.setattr(self_thresholds, 'HISTORY_BOXES_PER_IMAGE', 2)
    box_filter, labeled, seen = build_self_threshold_filter(window=10), [[(0, 1.0)] * 3], []
    scores = torch.rand(8, 6, generator=torch.Generator().manual_seed(0)).tolist()
    for image in ([(0, score) for score in row] for row in scores):
        seen.append(image)
        assert apply_filter(box_filter, labeled, [image]) == compute_reference_masks(
            labeled, seen[-3:], [image], 1
        )


def test_selection_is_invariant_to_score_scale():
    labeled = [[(0, 1.0), (0, 1.0), (1, 1.0)]]
    for scale in (1, 0.25):
        detections = [(0, 0.9), (0, 0.8), (0, 0.7), (1, 0.4), (1, 0.3)]
        masks = apply_filter(
            build_self_threshold_filter(),
            labeled,
            [[(label, score * scale) for label, score in detections]],
        )
        assert masks == [[True, True, False, True, False]]
