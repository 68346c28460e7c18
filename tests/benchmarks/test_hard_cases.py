"""The hard cases' datasets, from a synthetic VOC dataset of solid-color rectangles."""

import cv2
import numpy as np
import pytest

from benchmarks import hard_cases
from benchmarks.gain.burn_in import extract_burn_in_config
from benchmarks.gain.cases import CASES
from mmssod.config.baseline import is_baseline
from mmssod.data.images import read_image
from mmssod.data.load import load_data

COLORS = dict(
    bird=(255, 0, 0), bus=(0, 255, 0), dog=(0, 0, 255), car=(255, 255, 0), person=(0, 255, 255)
)
XML_TEMPLATE = """<annotation><filename>{}.png</filename>
<size><width>{}</width><height>{}</height></size>
<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>
</bndbox></object></annotation>"""


@pytest.fixture(scope='module')
def voc_root(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp('VOCdevkit'), np.random.default_rng(0)
    for directory in ('Annotations', 'JPEGImages', 'ImageSets/Main'):
        (root / 'VOC2007' / directory).mkdir(parents=True)
    for index, name in enumerate(list(COLORS) * 35):
        (width, height), (x, y) = rng.integers(90, 160, 2), rng.integers(12, 40, 2)
        image = np.zeros((height, width, 3), np.uint8)
        image[y : y + 30, x : x + 45] = COLORS[name]
        cv2.imwrite(str(root / f'VOC2007/JPEGImages/{index}.png'), image)
        text = XML_TEMPLATE.format(index, width, height, name, x + 1, y + 1, x + 45, y + 30)
        (root / f'VOC2007/Annotations/{index}.xml').write_text(text)
    (root / 'VOC2007/ImageSets/Main/trainval.txt').write_text('\n'.join(map(str, range(175))))
    return str(root)


def test_mosaic_boxes_enclose_their_objects(voc_root, tmp_path):
    mosaics = CASES['small_and_dense'](voc_root, 1, tmp_path).labeled
    assert (len(mosaics), len(mosaics.labels)) == (6, 54)
    for image, label, box in zip(mosaics.box_images, mosaics.labels, mosaics.boxes):
        left, top, right, bottom = box.round().astype(int)
        pixels = read_image(mosaics.paths[image])
        interior = pixels[top + 1 : bottom - 1, left + 1 : right - 1]
        assert (interior == COLORS[mosaics.classes[label]]).all()
        assert not pixels[top:bottom, [left - 3, right + 2]].any()


def test_cases_use_version_1_validation_split(voc_root, tmp_path):
    source = dict(path='VOC2007/ImageSets/Main/trainval.txt')
    data_cfg = dict(
        root=voc_root, labeled=source, hold_out=dict(share=0.2, seed=0), split_version=1
    )
    expected = load_data(dict(data_cfg, classes=('car',), subset='boxes')).val
    assert list(CASES['mostly_empty'](voc_root, 1, tmp_path).val.paths) == list(expected.paths)


def test_case_jobs_share_burn_in_and_have_disjoint_splits(voc_root, tmp_path):
    jobs = hard_cases.create_case_jobs('mostly_empty', 1, voc_root, tmp_path, [])
    baseline, recipe = (job.cfg for job in jobs)
    assert is_baseline(baseline.model) and not is_baseline(recipe.model)
    assert extract_burn_in_config(baseline).to_dict() == extract_burn_in_config(recipe).to_dict()
    data = load_data(recipe.data)
    assert np.diff(data.labeled.offsets).tolist() == [1] * 20
    splits = (data.labeled, data.unlabeled, data.val)
    assert len({path for split in splits for path in split.paths}) == sum(map(len, splits)) == 175
