"""Compare the color operations with Pillow's, which the papers' reference code uses."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from mmssod.datasets.transforms import (
    GreyPatches,
    NoisePatch,
    RandomBlur,
    RandomColourOp,
    RandomGrey,
    color,
)

NOISE = np.random.default_rng(0).integers(30, 210, (12, 16, 3), dtype=np.uint8)
IMAGES = {
    'photo': cv2.resize(NOISE, (80, 60), interpolation=cv2.INTER_CUBIC),
    'flat': np.full((20, 20, 3), (10, 100, 200), np.uint8),
    'tiny': NOISE[:4, :4].copy(),
}


@pytest.fixture(params=IMAGES)
def image(request):
    return IMAGES[request.param]


def compute_pillow_error(actual, image, operation):
    """Return the absolute difference of the BGR image `actual` from Pillow's `operation(image)`."""
    expected = np.asarray(operation(Image.fromarray(image[..., ::-1])).convert('RGB'))[..., ::-1]
    assert actual.dtype == np.uint8
    return np.abs(actual.astype(int) - expected)


def test_lut_operations_match_pillow(image):
    assert compute_pillow_error(color.auto_contrast(image), image, ImageOps.autocontrast).max() <= 1
    assert not compute_pillow_error(color.equalize(image), image, ImageOps.equalize).any()
    for level in (0, 100, 256):
        reference = lambda pil_image: ImageOps.solarize(pil_image, level)  # noqa: B023, E731
        assert not compute_pillow_error(color.solarize(image, level), image, reference).any()
    for bits in (1, 4):
        reference = lambda pil_image: ImageOps.posterize(pil_image, bits)  # noqa: B023, E731
        assert not compute_pillow_error(color.posterize(image, bits), image, reference).any()


@pytest.mark.parametrize('factor', [0.1, 0.6, 1.9])
@pytest.mark.parametrize(
    ('operation', 'enhancer'),
    [
        (color.adjust_brightness, ImageEnhance.Brightness),
        (color.adjust_contrast, ImageEnhance.Contrast),
        (color.adjust_saturation, ImageEnhance.Color),
        (color.adjust_sharpness, ImageEnhance.Sharpness),
    ],
)
def test_enhancements_match_pillow(image, operation, enhancer, factor):
    errors = compute_pillow_error(
        operation(image, factor), image, lambda pil_image: enhancer(pil_image).enhance(factor)
    )
    # Pillow truncates twice, and does not sharpen the border.
    assert errors[1:-1, 1:-1].max() <= 2


@pytest.mark.parametrize('turns', [-0.1, 0, 0.05])
def test_hue_matches_pillow(image, turns):
    def shift_hue(pil_image):
        hsv = np.array(pil_image.convert('HSV'))
        hsv[..., 0] = (hsv[..., 0].astype(int) + round(turns * 255)) % 256
        return Image.frombytes('HSV', pil_image.size, hsv.tobytes())

    errors = compute_pillow_error(color.adjust_hue(image, turns), image, shift_hue)
    assert errors.mean() < 3 and errors.max() <= 10  # One step of an 8-bit hue is 6 levels.


def test_grayscale_and_blur_match_pillow():
    image = IMAGES['photo']
    assert compute_pillow_error(RandomGrey(1).apply(image), image, ImageOps.grayscale).max() <= 1
    blurred = RandomBlur(1, (2, 2)).apply(image)
    errors = compute_pillow_error(
        blurred, image, lambda pil_image: pil_image.filter(ImageFilter.GaussianBlur(2))
    )
    assert errors[6:-6, 6:-6].max() <= 3


def test_random_color_op_samples_all_operations(monkeypatch):
    sampled = set()
    spies = {name: lambda *_, name=name: sampled.add(name) for name in RandomColourOp.OPS}
    monkeypatch.setattr(RandomColourOp, 'OPS', spies)
    np.random.seed(0)
    for _ in range(100):
        RandomColourOp()(dict(img=None))
    assert len(sampled) == 9


def test_erased_patches_match_configured_sizes():
    np.random.seed(0)
    make_blank_image = lambda: np.zeros((100, 200, 3), np.uint8)  # noqa: E731
    gray_boxes = [
        cv2.boundingRect(GreyPatches((1, 1)).apply(make_blank_image())[..., 0]) for _ in range(200)
    ]
    np.testing.assert_allclose(np.max(gray_boxes, axis=0)[2:], [39, 19], atol=1)
    patch = NoisePatch(1, area=(0.05, 0.2), ratio=(0.3, 3.3))
    noise_boxes = [cv2.boundingRect(patch.apply(make_blank_image()).max(2)) for _ in range(200)]
    widths, heights = np.array(noise_boxes).T[2:]
    areas, ratios = widths * heights / 20000, heights / widths
    np.testing.assert_allclose([areas.min(), areas.max()], [0.05, 0.2], rtol=0.08)
    np.testing.assert_allclose([ratios.min(), ratios.max()], [0.3, 3.3], rtol=0.15)
