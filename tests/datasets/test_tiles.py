from functools import lru_cache
from itertools import groupby

import numpy as np
import pytest
from PIL import Image

from mmssod.apis.config_generation.tiling import choose_tiling
from mmssod.data.config import parse_tiling
from mmssod.data.image_set import ImageSet, PackedPaths
from mmssod.data.images import read_image
from mmssod.data.load import LoadedData
from mmssod.data.tile_paths import get_source_path
from mmssod.data.tiling import Tiling
from mmssod.datasets import TwoSourceSampler, tiles
from mmssod.datasets.tiles import TileEpochSampler, tile_images

TILING = Tiling((100, 100), pyramid=False)


def write_image_set(directory, size, boxes, count=1, annotation_scale=1):
    """Write `count` black images with white `boxes`, annotated at `annotation_scale`."""
    image = Image.new('1', size)
    for box in boxes:
        image.paste(1, box)
    paths = [directory / f'{index}.png' for index in range(count)]
    for path in paths:
        image.save(path)
    flags = np.zeros(count * len(boxes), bool)
    return ImageSet(
        PackedPaths(paths),
        np.tile(size, (count, 1)) * annotation_scale,
        np.arange(count),
        np.arange(count + 1) * len(boxes),
        ('square',),
        np.tile(np.reshape(boxes, (-1, 4)), (count, 1)) * float(annotation_scale),
        flags.astype(int),
        flags.astype(float),
        flags,
        flags,
    )


@pytest.mark.parametrize('annotation_scale', [1, 2])
@pytest.mark.parametrize('box', [(60, 60, 120, 90), (30, 30, 280, 170)])
def test_boxes_match_the_pixels_of_their_tile(tmp_path, box, annotation_scale):
    result = tile_images(write_image_set(tmp_path, (400, 250), [box], 1, annotation_scale), TILING)
    assert len(result) == 15
    for index, path in enumerate(result.paths):
        mask, boxes = read_image(path)[..., 0], result.boxes[result.get_rows(index)]
        if len(boxes):
            assert boxes.tolist() == [list(Image.fromarray(mask).getbbox())]
        else:
            assert np.count_nonzero(mask) <= 0.2 * min(
                mask.size, np.ptp([box[:2], box[2:]], 0).prod()
            )
    assert len(result.boxes) >= 2


def test_small_and_unreadable_images_keep_their_paths(tmp_path):
    images = write_image_set(tmp_path, (90, 60), [], count=2)
    images.sizes[:] = 0
    (tmp_path / '1.png').write_text('damaged')
    assert list(tile_images(images, TILING).paths) == list(images.paths)


def test_labeled_batches_balance_objects_and_background(tmp_path):
    result = tile_images(write_image_set(tmp_path, (700, 700), [(5, 5, 20, 20)], 4), TILING)
    sampler = TwoSourceSampler(result, result, 8, 400, tiling=TILING)
    indices = [index for plan in sampler for index in plan.labeled]
    assert np.diff(result.offsets)[indices].mean() == 0.5
    assert len(set(indices)) > 0.8 * len(result)
    assert sampler.labeled_epoch_fraction == 8 / len(result)
    sampler.start = 390
    assert [index for plan in sampler for index in plan.labeled] == indices[-40:]


def test_epoch_visits_files_in_groups_that_fit_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, 'GROUP_BYTES', 3 * 250 * 250 * 3 + 1)
    result = tile_images(write_image_set(tmp_path, (250, 250), [], count=12), TILING)
    order = TileEpochSampler(result).sample_order(np.random.default_rng(0))
    assert sorted(order) == list(range(len(result)))
    files = [get_source_path(result.paths[index]) for index in order]
    assert {len(set(group)) for group in np.reshape(files, (4, -1))} == {3}
    assert len(list(groupby(files))) > 36


def test_run_shorter_than_an_epoch_samples_every_large_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, 'GROUP_BYTES', 3 * 250 * 250 * 3 + 1)
    result = tile_images(write_image_set(tmp_path, (250, 250), [], count=12), Tiling((16, 16)))
    order = TileEpochSampler(result).sample_order(np.random.default_rng(0))
    assert sorted(order) == list(range(len(result)))
    files = [get_source_path(result.paths[index]) for index in order]
    assert len(set(files[: len(files) // 4])) == 12

    simulated_cache = lru_cache(maxsize=6)(str)  # two groups
    list(map(simulated_cache, files))
    assert simulated_cache.cache_info().misses <= 4 * 12


@pytest.mark.parametrize(
    ('size', 'side', 'expected_tile_side'),
    [
        ((6000, 4000), 24, 256),
        ((6000, 4000), 96, 1024),
        ((6000, 4000), 600, None),
        ((320, 240), 8, None),
    ],
)
def test_init_enables_tiling_for_small_objects(tmp_path, size, side, expected_tile_side):
    images = write_image_set(tmp_path, size, [(x, x, x + side, x + side) for x in range(0, 200, 4)])
    choice = choose_tiling(LoadedData(images.classes, images, val=images), (256, 256), 512 * 384)
    if expected_tile_side is None:
        assert choice is None
    else:
        assert parse_tiling(choice.section).size == (expected_tile_side,) * 2
        assert choice.scale == (256, 256)
        assert choice.max_detections > 100
