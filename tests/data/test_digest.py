from dataclasses import replace

import numpy as np
import pytest

from mmssod.data.digest import compute_annotation_digest
from mmssod.data.image_set import PackedPaths
from mmssod.data.load import load_data
from tests.tiny import make_tiny_config


@pytest.fixture
def images(shapes):
    return load_data(make_tiny_config('supervised', shapes).data, ['labeled']).labeled


def test_digest_ignores_directory_and_image_order(images):
    moved = replace(images, paths=PackedPaths(f'/moved/{path}' for path in images.paths))
    reordered = moved.select(np.arange(len(images))[::-1])
    assert compute_annotation_digest(reordered) == compute_annotation_digest(images)


@pytest.mark.parametrize('column', ['boxes', 'labels', 'crowd', 'difficult', 'sizes'])
def test_digest_depends_on_each_column(images, column):
    values = getattr(images, column).copy()
    values[0] += 1 if values.dtype != bool else True
    edited = replace(images, **{column: values})
    assert compute_annotation_digest(edited) != compute_annotation_digest(images)
