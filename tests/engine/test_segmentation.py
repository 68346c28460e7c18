import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmssod.engine.segmentation import select_windows
from mmssod.models.refiners.sam import compute_polygon


def test_polygon_matches_largest_component():
    y, x = (np.mgrid[:48, :64] + 0.5) / np.reshape([48, 64], (2, 1, 1))
    logits = np.maximum(0.2 - np.hypot(x - 0.6, y - 0.4), 0.03 - np.hypot(x - 0.35, y - 0.15))
    polygon = compute_polygon(logits.astype(np.float32), np.array([0.3, 0.1, 0.9, 0.7]))
    np.testing.assert_allclose(np.hypot(*(polygon - (0.6, 0.4)).T), 0.2, atol=0.003)
    assert cv2.contourArea(polygon.astype(np.float32)) == pytest.approx(np.pi * 0.04, rel=0.03)


def test_empty_mask_falls_back_to_box():
    polygon = compute_polygon(-np.ones((8, 8), np.float32), np.array([0.1, 0.2, 0.5, 0.6]))
    assert polygon.tolist() == [[0.1, 0.2], [0.5, 0.2], [0.5, 0.6], [0.1, 0.6]]


@given(st.integers(1, 20_000), st.integers(1, 20_000))
def test_window_contains_box_and_has_bounded_size(width, height):
    generator, size = np.random.default_rng(0), np.array([width, height])
    sizes = size * generator.random((200, 2)) ** 4
    corners = (size - sizes) * generator.random((200, 2))
    windows = select_windows(np.hstack([corners, corners + sizes]), width, height)
    assert ((windows[:, :2] >= 0) & (windows[:, :2] <= corners)).all()
    assert ((corners + sizes <= windows[:, 2:]) & (windows[:, 2:] <= size)).all()
    window_sides = (windows[:, 2:] - windows[:, :2]).max(1)
    assert (window_sides <= np.maximum(16 * sizes.max(1), 512) + 1).all()
