import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmssod.data.config import parse_tiling
from mmssod.data.detections import Detections
from mmssod.data.tiled_detection import describe_oversized_image, detect_tiled, resolve_tiling
from mmssod.data.tiling import Tiling, merge_tile_boxes
from mmssod.errors import UserError


def draw_rectangles(size, boxes):
    image = np.zeros((*size[::-1], 3), np.uint8)
    for x1, y1, x2, y2 in boxes:
        image[y1:y2, x1:x2] = 255
    return image


def detect_components(crops):
    """An exact detector of white rectangles, which also reports those that the crop cuts."""
    assert len({crop.shape for crop in crops}) == 1
    results = []
    for crop in crops:
        stats = cv2.connectedComponentsWithStats(crop[..., 0].copy())[2][1:]
        boxes = np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]]).astype(np.float32)
        zeros = np.zeros(len(boxes), int)
        results.append(Detections(zeros, boxes, np.full(len(boxes), 0.9, np.float32), zeros))
    return results


def assert_same_boxes(detections, expected):
    assert sorted(detections.boxes.round().tolist()) == sorted(map(list, expected))
    np.testing.assert_allclose(detections.scores, 0.9)


@given(st.integers(1, 900), st.integers(1, 900), st.integers(32, 300), st.floats(0.05, 0.75))
def test_windows_cover_the_image_with_equal_tiles(width, height, side, overlap):
    windows = Tiling((side, side), overlap, pyramid=False).compute_windows(width, height)
    assert draw_rectangles((width, height), windows).all()
    assert (windows[:, 2:] - windows[:, :2] == np.minimum(side, (width, height))).all()
    assert windows.min() == 0 and (windows[:, 2:] <= (width, height)).all()
    assert len(np.unique(windows, axis=0)) == len(windows)
    assert (np.diff(np.unique(windows[:, 0])) <= side - int(side * overlap)).all()


def test_pyramid_ends_with_the_whole_image():
    windows = Tiling((100, 100)).compute_windows(2000, 300)
    sizes = np.unique(windows[:, 2:] - windows[:, :2], axis=0)
    assert sizes.tolist() == [[100, 100], [400, 300], [1600, 300], [2000, 300]]
    assert Tiling((100, 100)).compute_windows(80, 100).tolist() == [[0, 0, 80, 100]]


@pytest.mark.parametrize('pyramid', [False, True])
@given(x=st.integers(0, 150), y=st.integers(0, 150), size=st.tuples(*[st.integers(4, 250)] * 2))
def test_object_of_any_size_and_position_gives_one_exact_box(pyramid, x, y, size):
    box = (x, y, x + size[0], y + size[1])
    image = draw_rectangles((420, 400), [box])
    tiling = Tiling((100, 100), pyramid=pyramid)
    assert_same_boxes(detect_tiled(image, tiling, detect_components), [box])


def test_dense_objects_stay_separate_and_are_not_capped():
    boxes = [(x, y, x + 14, y + 14) for x in range(3, 580, 17) for y in range(3, 380, 17)]
    detections = detect_tiled(
        draw_rectangles((600, 400), boxes), Tiling((100, 100)), detect_components
    )
    assert len(boxes) > 700
    assert_same_boxes(detections, boxes)


def test_pyramid_detects_object_missed_in_every_tile():
    def detect_complete_components(crops):
        return [
            found[(found.boxes[:, :2] > 0).all(1) & (found.boxes[:, 2:] < crop.shape[1::-1]).all(1)]
            for crop, found in zip(crops, detect_components(crops))
        ]

    boxes = [(50, 60, 290, 250), (330, 330, 340, 340)]
    image = draw_rectangles((400, 400), boxes)
    assert_same_boxes(detect_tiled(image, Tiling((100, 100)), detect_complete_components), boxes)


def test_classes_are_merged_separately():
    windows = Tiling((100, 100), 0.5, pyramid=False).compute_windows(150, 100)
    boxes = np.array([[60, 10, 90, 40], [10, 10, 40, 40], [10, 10, 40, 40]], np.float32)
    rows, merged, scores = merge_tile_boxes(
        windows, np.array([0, 1, 1]), boxes, np.array([0.5, 0.7, 0.9]), np.array([0, 0, 1])
    )
    assert sorted(rows.tolist()) == [1, 2]
    np.testing.assert_allclose(merged, [[60, 10, 90, 40]] * 2)
    assert scores[0] >= scores[1]


def test_image_without_detections_has_empty_result():
    detections = detect_tiled(draw_rectangles((300, 200), []), Tiling((64, 64)), detect_components)
    assert detections.boxes.shape == (0, 4)


def test_tile_option_resolves_tiling():
    trained = Tiling((300, 300), 0.3, pyramid=False)
    assert resolve_tiling(None, trained, (256, 256)) is trained
    assert resolve_tiling(True, trained, (256, 256)) is trained
    assert resolve_tiling(False, trained, (256, 256)) is None
    assert resolve_tiling(None, None, (256, 256)) is None
    assert resolve_tiling(True, None, (800, 1333)) == Tiling((1333, 800))
    assert resolve_tiling(500, trained, (256, 256)) == Tiling((500, 500), 0.3, pyramid=False)
    with pytest.raises(UserError, match='at least 32, not 1'):
        resolve_tiling(1, None, (256, 256))


def test_only_oversized_image_is_reported():
    assert '--tile' in describe_oversized_image((6000, 4000), (256, 256))
    assert '--tile' in describe_oversized_image((1200, 900), (256, 256), (320, 240))
    assert describe_oversized_image((4000, 6000), (256, 256), (6000, 4000)) is None
    assert describe_oversized_image((640, 480), (256, 256)) is None


@pytest.mark.parametrize(
    ('section', 'message'),
    [
        (True, 'must be a dict'),
        ({}, 'size is missing'),
        (dict(size=(100, 8)), 'at least 32'),
        (dict(size=(64, 64, 64)), 'must be an integer'),
        (dict(size=64, overlap=1), 'overlap must be a number'),
        (dict(size=64, overlaps=0.2), "Did you mean 'overlap'"),
    ],
)
def test_invalid_sections_are_rejected(section, message):
    with pytest.raises(UserError, match=message):
        parse_tiling(section)
