"""Boxes stay aligned with their objects in every view, and misaligning transforms are rejected."""

import random

import cv2
import numpy as np
import pytest
import torch
from mmcv.transforms import BaseTransform
from mmdet.models import DetDataPreprocessor

from mmssod.datasets.transforms import RandomGeometricOp
from mmssod.datasets.transforms.inputs import make_pipeline_input
from mmssod.datasets.views import Views
from mmssod.errors import UserError
from mmssod.models import View

BOX = (210, 150, 350, 270)
WEAK_PIPELINE = [
    dict(type='Rescale', short_side=(0.5, 1.5), long_side=(0.5, 1.5)),
    dict(type='RandomMirror'),
]


class Transpose(BaseTransform):
    """The custom transform example from the documentation."""

    def transform(self, results):
        results['img'] = np.ascontiguousarray(results['img'].transpose(1, 0, 2))
        results['img_shape'] = results['img'].shape[:2]
        swap = np.array([[0, 1, 0], [1, 0, 0], [0, 0, 1]])
        results['homography_matrix'] = swap @ results['homography_matrix']
        return results


class FlipWithoutMatrix(BaseTransform):
    def transform(self, results):
        return {**results, 'img': results['img'][::-1]}


class TransformWithoutReturn(BaseTransform):
    def transform(self, results):
        results['img'] //= 2


GEOMETRIC_TRANSFORMS = [
    dict(type='Rescale', short_side=(0.3, 2), long_side=(0.3, 2), per_batch=False),
    dict(type='RandomMirror', prob=1),
    *(dict(type='RandomGeometricOp', ops=[op], max_degrees=20) for op in RandomGeometricOp.OPS),
    dict(type=Transpose),
    dict(type='RandomZoom', factor=(0.5, 1.2)),
    dict(type='RandomApply', transforms=[dict(type='RandomMirror')], prob=0.9),
    dict(type='Resize', scale=(300, 500)),
    dict(type='RandomResize', scale=[(500, 200), (500, 400)], keep_ratio=True),
    dict(type='RandomChoiceResize', scales=[(300, 200), (400, 300)], keep_ratio=True),
    dict(type='FixScaleResize', scale=(300, 200), keep_ratio=True),
    dict(type='FixShapeResize', width=300, height=300, keep_ratio=True),
    dict(type='ResizeShortestEdge', scale=200, max_size=400),
    dict(type='RandomFlip', prob=0.9, direction=['horizontal', 'vertical', 'diagonal']),
    dict(type='RandomCrop', crop_size=(0.7, 0.7), crop_type='relative_range'),
    dict(type='Pad', size_divisor=64),
    *(dict(type=name) for name in ('Rotate', 'ShearX', 'ShearY', 'TranslateX', 'TranslateY')),
    dict(type='RandAugment', aug_space=[[dict(type='Rotate')], [dict(type='ShearX')]], aug_num=1),
]
PHOTOMETRIC_TRANSFORMS = [
    *(dict(type=name) for name in ('RandomColourOp', 'ColourJitter', 'RandomGrey', 'RandomBlur')),
    *(dict(type=name) for name in ('GreyPatches', 'PhotoMetricDistortion', 'YOLOXHSVRandomAug')),
    *(dict(type=name) for name in ('Color', 'Brightness', 'Contrast', 'Sharpness', 'Solarize')),
    *(
        dict(type=name)
        for name in ('SolarizeAdd', 'Posterize', 'Equalize', 'AutoContrast', 'Invert')
    ),
    dict(type='NoisePatch', prob=1, area=(0.05, 0.2), ratio=(0.3, 3.3)),
    dict(type='RandomErasing', n_patches=(1, 5), ratio=(0, 0.2)),
    dict(type='CutOut', n_holes=3, cutout_ratio=[(0.2, 0.2)]),
]


def get_transform_id(cfg):
    return f'{getattr(cfg["type"], "__name__", cfg["type"])}{"".join(cfg.get("ops", ""))}'


def make_sample():
    image = np.zeros((480, 720, 3), np.uint8)
    image[BOX[1] : BOX[3], BOX[0] : BOX[2], 2] = 255
    boxes = dict(original_boxes=np.array([BOX]), labels=np.array([0]))
    return {**make_pipeline_input(image, (720, 480)), **boxes}


def make_views(*transforms):
    return Views(dict(weak=dict(pipeline=transforms)), ['weak'])


def find_red_box(view):
    """Return the bounding box of the pixels with red - green > 127, which excludes gray fill."""
    red = view.images[0, 2] - view.images[0, 1] > 127
    x, y, width, height = cv2.boundingRect(red.numpy().astype(np.uint8))
    return torch.tensor([x, y, x + width, y + height]).float()


@pytest.mark.parametrize('transform', GEOMETRIC_TRANSFORMS, ids=get_transform_id)
def test_box_mapped_between_views_aligns_with_object(transform):
    cfgs = dict(
        weak=dict(pipeline=WEAK_PIPELINE), strong=dict(pipeline=[*WEAK_PIPELINE, transform])
    )
    views = Views(cfgs, cfgs)
    for seed in range(3):
        batch, mapped_boxes = views.generate([], [make_sample()], [seed]), []
        for is_bf16 in (False, True):
            with torch.autocast('cpu', torch.bfloat16, enabled=is_bf16):
                weak, strong = (View.from_batch(batch[k], DetDataPreprocessor()) for k in cfgs)
                mapped_boxes.append(
                    weak.boxes.transform(weak.get_transforms_to(strong), strong.sizes).xyxy[0, 0]
                )
        assert torch.equal(*mapped_boxes)
        torch.testing.assert_close(weak.boxes.xyxy[0, 0], find_red_box(weak), atol=0.51, rtol=0)
        # A rotated corner covers less than half of its outermost pixel.
        torch.testing.assert_close(mapped_boxes[0], find_red_box(strong), atol=1.5, rtol=0)


@pytest.mark.parametrize('transform', GEOMETRIC_TRANSFORMS[:9], ids=get_transform_id)
def test_homography_has_subpixel_accuracy(transform):
    for seed in range(3):
        sample = make_sample()
        sample['img'] = cv2.GaussianBlur(sample['img'], (0, 0), 3)  # A sharp edge would alias.
        view = make_views(transform).generate([], [sample], [seed])['weak']
        pixels = view['pixels'][0].numpy()
        moments = cv2.moments(cv2.subtract(pixels[..., 2], pixels[..., 1]))
        center = np.array([moments['m10'], moments['m01']]) / moments['m00'] + 0.5
        expected = view['matrices'][0].numpy() @ [280, 210, 1]
        np.testing.assert_allclose(center, expected[:2], atol=0.1)


def test_box_below_min_visible_is_dropped():
    zoom = dict(type='RandomZoom', factor=(3, 3), max_stretch=1)
    views = Views(dict(labeled=dict(pipeline=[zoom], min_visible=0.4)), ['labeled'])
    full_area, valid_flags = 9 * (BOX[2] - BOX[0]) * (BOX[3] - BOX[1]), []
    for seed in range(12):
        batch = views.generate([make_sample()], [], [seed])['labeled']
        view = View.from_batch(batch, DetDataPreprocessor())
        red = int((view.images[0, 2] - view.images[0, 1] > 127).sum())
        assert view.boxes.valid.item() == (red > 0.4 * full_area)
        valid_flags += [view.boxes.valid.item()] if red else []
    assert set(valid_flags) == {False, True}


@pytest.mark.parametrize('transform', PHOTOMETRIC_TRANSFORMS, ids=get_transform_id)
def test_photometric_transform_preserves_geometry_and_input(transform):
    views, sample = make_views(transform, dict(type='RandomColourOp')), make_sample()
    for seed in range(2):
        view = views.generate([], [sample], [seed])['weak']
        assert view['shapes'] == [[480, 720]] and torch.equal(view['matrices'][0], torch.eye(3))
    assert np.array_equal(sample['img'], make_sample()['img'])


def test_float_output_is_clipped_to_uint8():
    views = make_views(dict(type='PhotoMetricDistortion'))
    white = make_pipeline_input(np.full((8, 8, 3), 250, np.uint8), (8, 8))
    assert (
        min(views.generate([], [white], [seed])['weak']['pixels'].min() for seed in range(30)) > 100
    )


@pytest.mark.parametrize(
    ('transform', 'message'),
    [
        (dict(type='RandomAffine'), 'RandomAffine'),
        (dict(type='Mosaic'), 'fails on a single image'),
        (dict(type='MixUp'), 'fails on a single image'),
        (dict(type='CachedMosaic', img_scale=(64, 64)), 'CachedMosaic'),
        (dict(type='RandomShift', prob=0.01), 'RandomShift'),
        (dict(type='Expand'), 'moves pixels'),
        (dict(type='CenterCrop', crop_size=100), 'moves pixels'),
        (dict(type='MinIoURandomCrop'), 'fails on a single image'),
        (dict(type='RandomApply', transforms=[dict(type='Expand')], prob=0.01), 'Expand'),
        (dict(type=FlipWithoutMatrix), 'moves pixels'),
        (dict(type=TransformWithoutReturn), 'fails on a single image'),
        (dict(type='LoadImageFromFile'), 'fails on a single image'),
        (dict(type='PackDetInputs'), 'fails on a single image'),
        (dict(type='RandomGrayscale', prob=0.1), 'three channels'),
        (dict(type='Normalize', mean=[120] * 3, std=[58] * 3), 'normalizes its own'),
        (dict(type='RandomResize', scale=[(9, 9)] * 2, keep_ratoi=True), 'keep_ratoi'),
        (dict(type='Rescal'), "Did you mean 'Rescale'"),
        (dict(type='Rescale', short_side=0.5), 'two numbers'),
        (dict(type='Rescale', short_side=(400, 1200)), 'from 0.01 to 10'),
        (dict(type='RandomBlur', sigma=(2, 1)), 'upper bound'),
        (dict(type='GreyPatches', count=3), 'two numbers'),
        (dict(type='NoisePatch', prob=1, area=(0, 1), ratio=(0, 1)), 'ratio must be'),
        (dict(type='RandomColourOp', ops='equalize'), 'must list'),
        (dict(type='RandomGeometricOp', ops=['rotat']), "Did you mean 'rotate'"),
    ],
)
def test_views_reject_invalid_transform(transform, message):
    with pytest.raises(UserError, match=message):
        make_views(transform)


@pytest.mark.parametrize(
    ('cfgs', 'message'),
    [
        (dict(), "'labeled' is required"),
        (dict(labeled=WEAK_PIPELINE), r'dict\(pipeline'),
        (dict(labeled=dict(pipline=WEAK_PIPELINE)), "Did you mean 'pipeline'"),
        (dict(labeled={}, labeld={}), "Did you mean 'labeled'"),
        (dict(labeled=dict(base='labeled')), 'must not form a cycle'),
        (dict(labeled=dict(base='weak'), weak={}), 'the same images'),
        (dict(labeled=dict(keep_base=True)), 'has a base'),
    ],
)
def test_views_reject_invalid_config(cfgs, message):
    with pytest.raises(UserError, match=message):
        Views(cfgs, ['labeled'])


def test_transform_verification_preserves_rng_state():
    draws = []
    for transforms in ([], [dict(type='RandomFlip', prob=0.5)]):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        make_views(*transforms)
        draws.append((random.random(), np.random.rand(), torch.rand(1).item()))
    assert draws[0] == draws[1]


def test_views_share_base_and_use_independent_seeds():
    patches = [dict(type='GreyPatches', count=(4, 4))]
    cfgs = dict(
        labeled_weak=dict(pipeline=WEAK_PIPELINE),
        labeled=dict(base='labeled_weak', keep_base=True, pipeline=patches),
        weak=dict(pipeline=WEAK_PIPELINE),
        strong=dict(base='weak', pipeline=patches),
    )
    images = [make_sample(), make_sample()]
    views = Views(cfgs, ['labeled', 'weak', 'strong', 'strong#2']).generate(images, images, [0])
    assert (views['labeled']['pixels'][..., 0] == 128).flatten(1).any(1).tolist() == [0, 0, 1, 1]
    assert not (views['weak']['pixels'][..., 0] == 128).any()
    assert torch.equal(views['strong#2']['matrices'], views['weak']['matrices'])
    assert not torch.equal(views['strong#2']['pixels'], views['strong']['pixels'])
    # Views are seeded independently, so methods are compared on identical pixels.
    single_view = Views(cfgs, ['strong']).generate([], images, [0])
    assert torch.equal(single_view['strong']['pixels'], views['strong']['pixels'])


@pytest.mark.parametrize('per_batch', [True, False])
def test_rescale_matches_soft_teacher_scale_range(per_batch):
    rescale = make_views(dict(type='Rescale', short_side=(0.5, 1.5), per_batch=per_batch))
    images = [make_pipeline_input(np.zeros((30, 30, 3), np.uint8), (133, 80))] * 2
    sides = np.array(
        [rescale.generate([], images, [seed])['weak']['shapes'] for seed in range(200)]
    )
    np.testing.assert_allclose([sides.min(), sides.mean(), sides.max()], [40, 80, 120], atol=3)
    assert (sides[:, 0] == sides[:, 1]).all() == per_batch
