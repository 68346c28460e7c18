import numpy as np
import pytest
import torch
from mmdet.registry import TASK_UTILS
from torchvision.ops import box_iou

from mmssod.apis.config_generation import sizing
from mmssod.config.load import load_config
from mmssod.data.image_set import ImageSet, PackedPaths


@pytest.fixture(scope='module')
def detector():
    return load_config('mmssod::small/supervised.py').model.detector


def make_image_set(size, box, count=3):
    return ImageSet(
        PackedPaths(['a.jpg']),
        np.array([size]),
        np.zeros(1, int),
        np.array([0, count]),
        boxes=np.tile([0.0, 0, *box], (count, 1)),
        crowd=np.zeros(count, bool),
    )


@pytest.mark.parametrize(
    'size, box, scale',
    [
        ((4000, 3000), (900, 900), (256, 256)),
        ((200, 200), (80, 80), (224, 224)),  # no needless upscaling
        ((640, 480), (40, 40), (384, 384)),  # upscaled until the boxes are 24 pixels
        ((4000, 3000), (20, 20), (512, 512)),  # capped by max_pixels
        ((32, 32), (20, 20), (128, 128)),
    ],
)
def test_choose_image_scale_adapts_to_image_and_box_size(size, box, scale):
    assert sizing.choose_image_scale(make_image_set(size, box), (256, 256), 512 * 384) == scale


@pytest.mark.parametrize('box', [(60, 60), (18, 18), (8, 8), (16, 128), (180, 30)])
def test_anchor_overrides_cover_box_shape(detector, box):
    overrides = sizing.get_anchor_overrides(detector, np.array([box], float))
    generator = TASK_UTILS.build(
        dict(overrides['rpn_head']['anchor_generator'], type='AnchorGenerator')
    )
    centered = torch.tensor([[-box[0], -box[1], *box]]) / 2
    assert box_iou(centered, torch.cat(generator.base_anchors)).max() >= 0.5
    assert ('neck' in overrides) == (max(box) < 20)


def test_box_count_overrides_cover_dense_image(detector):
    overrides, max_detections = sizing.get_box_count_overrides(
        detector, make_image_set((640, 480), (9, 9), count=350)
    )
    assert max_detections == overrides['test_cfg']['rcnn']['max_per_img'] >= 350
    assert min(overrides['test_cfg']['rpn'].values()) >= 2 * 350
