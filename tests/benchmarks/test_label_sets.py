"""The corrupted labels and the redundant pool of the audit and selection benchmarks."""

from collections import Counter

import numpy as np
import pytest
from pycocotools import mask

from benchmarks.commands.audit import corrupt_labels
from benchmarks.commands.selection import sample_scenes, write_pool
from mmssod.data.formats import read_labeled
from mmssod.data.images import read_size


@pytest.fixture
def images(shapes):
    labeled = read_labeled(shapes / 'labeled.json', shapes / 'labeled').images
    return labeled.select(np.tile(np.arange(len(labeled)), 50))


def test_corrupt_labels_balances_error_kinds(images):
    corrupted, errors = corrupt_labels(images, seed=1)
    counts = Counter(error.kind for error in errors)
    assert len(errors) == round(len(images.boxes) / 10)
    assert max(counts.values()) - min(counts.values()) <= 1
    assert len(images.boxes) - len(corrupted.boxes) == counts['missing']
    ious = []
    for index in range(len(images)):
        corners = [item.boxes[item.get_rows(index)] for item in (corrupted, images)]
        boxes = [np.hstack([item[:, :2], item[:, 2:] - item[:, :2]]) for item in corners]
        ious += [row.max() for row in mask.iou(*boxes, [0] * len(boxes[1]))]
    changed = [iou for iou in ious if iou < 0.999]
    assert len(changed) == counts['loose'] and 0.35 <= min(changed) <= max(changed) <= 0.6


def test_pool_repeats_scenes_and_transforms_boxes(images, tmp_path):
    rng = np.random.default_rng(0)
    scenes, _ = sample_scenes(images, rng)
    assert 1.5 < len(scenes) / len(set(scenes)) < 2.5
    sources = images.select(scenes[:3])
    pool = write_pool(sources, tmp_path, rng)
    assert [list(read_size(path)) for path in pool.paths] == pool.sizes.tolist()
    shifts = sources.boxes - pool.boxes
    assert shifts.any() and (shifts >= 0).all() and shifts.max() <= 0.1 * sources.sizes.max()
