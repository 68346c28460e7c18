"""Mixup and mosaic against NumPy and OpenCV, and `PseudoMixing` end to end."""

from copy import deepcopy
from itertools import product

import cv2
import numpy as np
import pytest
import torch

from mmssod.errors import UserError
from mmssod.models.adapters import Targets
from mmssod.models.task_modules import assignment
from mmssod.models.terms import PseudoMixing, image_mixing
from mmssod.models.terms.image_mixing import AnnotatedImage
from mmssod.models.terms.mixing import ImageCache
from tests.models.helpers import (
    SCENES,
    assert_loss_and_gradients_close,
    build_perturbed_model,
    make_descending_keys,
    make_step,
    run_term,
)
from tests.tiny import make_tiny_batch, make_tiny_model
from tests.tiny_detectors import make_detector_config

parametrize_count = pytest.mark.parametrize('count', [0, 1, 6])


def make_image(height, width, count):
    generator = torch.Generator().manual_seed(height * width)
    corners = torch.rand(count, 2, 2, generator=generator).sort(1).values
    xyxy = (corners * torch.tensor([width, height])).flatten(1)
    return AnnotatedImage(
        torch.randn(3, height, width, generator=generator), xyxy, torch.arange(count)
    )


def pad_pixels(pixels, height, width):
    pixels = np.asarray(pixels)
    return np.pad(pixels, [(0, 0), (0, height - pixels.shape[1]), (0, width - pixels.shape[2])])


@parametrize_count
def test_mixup_matches_numpy(count):
    first, second = make_image(20, 30, count), make_image(26, 18, 2)
    mixed = image_mixing.apply_mixup(first, second)
    expected = (pad_pixels(first.pixels, 26, 30) + pad_pixels(second.pixels, 26, 30)) / 2
    np.testing.assert_allclose(mixed.pixels, expected, atol=1e-6)
    assert mixed.xyxy.tolist() == first.xyxy.tolist() + second.xyxy.tolist()
    assert mixed.labels.tolist() == [*range(count), 0, 1]


@parametrize_count
def test_mosaic_matches_opencv(count):
    images = [make_image(*shape, count) for shape in [(20, 30), (41, 20), (30, 50), (10, 10)]]
    tiles = [(0, 0, 12, 8), (20, 0, 8, 16), (0, 16, 20, 12), (20, 16, 4, 4)]  # x, y, width, height
    canvas, boxes = np.zeros((28, 28, 3), np.float32), []
    for item, (x, y, w, h) in zip(images, tiles):
        canvas[y : y + h, x : x + w] = cv2.resize(item.pixels.permute(1, 2, 0).numpy(), (w, h))
        scale_factor = np.array([w / item.shape[1], h / item.shape[0]] * 2)
        boxes += [box * scale_factor + [x, y, x, y] for box in item.xyxy.numpy()]
    tiled = image_mixing.apply_mosaic(images, 0.4)
    np.testing.assert_allclose(tiled.pixels.permute(1, 2, 0), canvas, atol=1e-4)
    np.testing.assert_allclose(tiled.xyxy, np.reshape(boxes, (-1, 4)), atol=1e-4)
    assert tiled.labels.tolist() == [*range(count)] * 4


@pytest.mark.parametrize('count', [0, 1, 60])
def test_erase_patches_matches_pixel_count_reference(count):
    before, patches = make_image(20, 30, count), [(0, 0, 14, 12), (4, 4, 18, 20), (4, 4, 18, 20)]
    erased_pixels = {
        cell for x1, y1, x2, y2 in patches for cell in product(range(x1, x2), range(y1, y2))
    }
    pixels, kept = before.pixels.clone(), []
    for x, y in erased_pixels:
        pixels[:, y, x] = 0
    for label, (x1, y1, x2, y2) in enumerate(before.xyxy.tolist()):
        covered = sum(
            max(min(x + 1, x2) - max(x, x1), 0) * max(min(y + 1, y2) - max(y, y1), 0)
            for x, y in erased_pixels
        )
        kept += [label] * (covered / ((x2 - x1) * (y2 - y1)) < 0.7)
    after = image_mixing.erase_patches(before, patches, 0.7)
    assert torch.equal(after.pixels, pixels) and before.pixels.all()
    assert after.labels.tolist() == kept and torch.equal(after.xyxy, before.xyxy[kept])
    assert count < 60 or 0 < len(kept) < count


@pytest.mark.parametrize('scene', SCENES)
def test_pseudo_mixing_mixes_with_cached_images(shapes, scene, monkeypatch):
    options = dict(cache_size=1, patches=(0, 0), mosaic_scale=(0.5, 0.5))
    cfg, model = build_perturbed_model(
        'unbiased_teacher', shapes, model__terms__mix=dict(type='PseudoMixing', **options)
    )
    monkeypatch.setattr(assignment, 'generate_random_keys', make_descending_keys)
    previous_step, step = (
        make_step(cfg, model, scene, unlabeled=(2, 3)),
        make_step(cfg, model, scene, 1),
    )
    run_term(model.terms['mix'], previous_step)
    losses = run_term(model.terms['mix'], step).losses

    def get_strong_image(step, image):
        view, boxes = step.views['strong'], step.pseudo('strong', 'cls')
        (height, width), valid = view.shapes[image], boxes.valid[image]
        columns = boxes.xyxy[image][valid], boxes.labels[image][valid]
        return AnnotatedImage(view.images[image, :, :height, :width], *columns)

    cached = get_strong_image(previous_step, 1)
    cached = cached._replace(pixels=cached.pixels.half().float())
    mixtures = {
        ('mixup', 1): [
            image_mixing.apply_mixup(get_strong_image(step, image), cached) for image in (0, 1)
        ],
        ('mosaic', 0.5): [image_mixing.apply_mosaic([cached] * 4, 0.5)],
    }
    expected = {}
    for (name, weight), batch in mixtures.items():
        view, boxes = image_mixing.collate_images(batch, 32)
        for image, item in enumerate(batch):
            assert np.array_equal(
                view.images[image], pad_pixels(item.pixels, *view.images.shape[2:])
            )
            assert view.sizes[image].tolist() == [*item.shape[::-1]]
            assert torch.equal(boxes.xyxy[image][boxes.valid[image]], item.xyxy)
        batch_losses = step.student(view).losses(Targets(boxes, boxes, boxes, is_labeled=False))
        expected.update({f'{name}_{key}': weight * loss for key, loss in batch_losses.items()})
    torch.testing.assert_close(losses, expected)
    assert (losses['mosaic_bbox'] > 0) == (scene != 'none')
    assert_loss_and_gradients_close(
        sum(losses.values()), sum(expected.values()), model.parameters()
    )


def test_patch_size_is_bounded_by_max_patch_side():
    np.random.seed(0)
    term = PseudoMixing(patches=(1, 1), max_patch_side=0.1)
    masks = [term._erase_random_patches(make_image(100, 200, 0)).pixels[0] == 0 for _ in range(100)]
    sides = [cv2.boundingRect(mask.numpy().astype(np.uint8))[2:] for mask in masks]
    np.testing.assert_allclose(np.max(sides, axis=0), [19, 9], atol=1)


def test_cache_keeps_latest_images_and_rolls_back_with_version():
    cache, get_heights = ImageCache(3), lambda: [item.shape[0] for item in cache.get_images()]
    cache.add_images([make_image(height, 4, 1) for height in (1, 2)], iteration=0)
    before = deepcopy(cache.version)
    for height in (3, 4):  # Two batches of one step, which is then skipped.
        cache.add_images([make_image(height, 4, 1)], iteration=1)
    assert get_heights() == [2, 3, 4]
    cache.version.copy_(before)
    assert get_heights() == [1, 2]
    cache.add_images([make_image(5, 4, 1)], iteration=2)
    assert get_heights() == [1, 2, 5] and len(cache._images_by_version) == 2


@pytest.mark.parametrize('name', ['fcos', 'retinanet', 'cascade'])
def test_mixing_and_self_thresholds_support_other_detectors(shapes, name):
    cfg = make_detector_config(
        name,
        shapes,
        model__terms__pseudo=dict(_delete_=True, type='PseudoMixing'),
        model__filters__cls__quota=dict(type='SelfThresholdFilter', floor=0.001, window=4),
    )
    model = make_tiny_model(cfg)
    for seed, is_bf16 in enumerate((False, True)):
        model.zero_grad()
        with torch.autocast('cpu', torch.bfloat16, enabled=is_bf16):
            losses, stats = model.loss(make_tiny_batch(cfg, model, seed, labeled=[0]))
        assert stats['pseudo.mixup_boxes'] > 0 and stats['pseudo.mosaic_boxes'] > 0
        sum(loss for key, loss in losses.items() if key.startswith('pseudo.')).backward()
        assert all(p.grad.isfinite().all() for p in model.student.parameters() if p.requires_grad)


def test_disabling_mixup_requires_mosaic(shapes):
    term = dict(type='PseudoMixing', mixup=False, regress=False, patches=(0, 0))
    cfg, model = build_perturbed_model('soft_teacher', shapes, model__terms__mix=term)
    losses = run_term(model.terms['mix'], make_step(cfg, model, 'many')).losses
    assert set(losses) == {'mosaic_rpn_cls', 'mosaic_cls'}
    with pytest.raises(UserError, match='mosaic_weight'):
        PseudoMixing(mixup=False, mosaic_weight=0)
