import random
from types import SimpleNamespace

import torch

from mmssod.models.component import DetectorInfo
from mmssod.models.filters import NestingFilter
from tests.models.helpers import make_boxes

PERSON, HEAD, ADJACENT = (0, 0, 10, 30), (2, 0, 8, 6), (8, 0, 18, 30)


def apply_nesting_filter(labeled, detections):
    box_filter, sizes = NestingFilter(), torch.ones(len(labeled) + len(detections), 2)
    box_filter.setup(DetectorInfo(2, None))
    step = SimpleNamespace(
        views=['labeled'], original_annotations=lambda: make_boxes(labeled, sizes)
    )
    mask = box_filter(step, make_boxes(detections, sizes))
    return [row[: len(image)] for row, image in zip(mask.tolist(), detections)]


def test_nesting_filter_keeps_class_pairs_nested_in_annotations():
    detections = [[(PERSON, 0, 0.9), (HEAD, 1, 0.8), (HEAD, 0, 0.5), (ADJACENT, 0, 0.4)]]
    disjoint = [[(PERSON, 0, 1.0)], [(HEAD, 1, 1.0)]]
    nested = [[(PERSON, 0, 1.0), (HEAD, 1, 1.0)]]
    assert apply_nesting_filter(disjoint, detections) == [[True, False, False, True]]
    assert apply_nesting_filter(disjoint + nested, detections) == [[True, True, False, True]]
    assert apply_nesting_filter(disjoint * 9 + nested, detections) == [[True, False, False, True]]


def test_nesting_filter_matches_pixel_count_reference():
    rng = random.Random(0)

    def make_box():
        x, y = rng.randrange(20), rng.randrange(20)
        return (
            (x, y, x + rng.randint(1, 12), y + rng.randint(1, 12)),
            rng.randrange(2),
            rng.random(),
        )

    def is_nested(*corners):
        a, b = ({(x, y) for x in range(c[0], c[2]) for y in range(c[1], c[3])} for c in corners)
        return 10 * len(a & b) > 7 * min(len(a), len(b))

    detections = [[make_box() for _ in range(count)] for count in (0, 1, 8, 15)]

    def find_suppressors(box, image):
        return [other for other in image if other[2] > box[2] and is_nested(other[0], box[0])]

    expected = [
        [
            all(find_suppressors(other, image) for other in find_suppressors(box, image))
            for box in image
        ]
        for image in detections
    ]
    assert apply_nesting_filter([[(PERSON, 0, 1.0)]], detections) == expected
    assert 0 < sum(expected[-1]) < 15


def test_suppressed_box_does_not_suppress_enclosed_boxes():
    members = [((x, 0, x + 9, 9), 0, score) for x, score in ((0, 0.95), (10, 0.6), (20, 0.6))]
    detections = [[*members, ((0, 0, 29, 9), 0, 0.7)]]
    assert apply_nesting_filter([[(PERSON, 0, 1.0)]], detections) == [[True, True, True, False]]
