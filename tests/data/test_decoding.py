import cv2
import numpy as np
import pytest
from PIL import Image

from mmssod.data import decoding
from mmssod.data.formats import read_unlabeled
from mmssod.data.images import UnreadableImageError, read_image, read_size
from mmssod.data.intensity import resolve_intensity_range
from mmssod.errors import UserError

RAMP = np.tile(np.linspace(0, 1, 52), (20, 1))
EXPECTED = np.dstack([(RAMP * 255).round()] * 3)


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


@pytest.mark.parametrize('suffix', ['png', 'tif', 'pnm', 'jp2'])
@pytest.mark.parametrize('channels', [1, 3])
@pytest.mark.parametrize('low, high', [(0, 1020), (0, 4080), (7400, 7451), (0, 65535)])
def test_16_bit_range_is_stretched(low, high, channels, suffix, tmp_path):
    samples = np.dstack([(low + RAMP * (high - low)).round().astype(np.uint16)] * channels)
    options = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] if suffix == 'jp2' else []
    cv2.imwrite(path := str(tmp_path / f'a.{suffix}'), np.tile(samples, (2, 1, 1)), options)
    np.testing.assert_array_equal(read_image(path, 'image')[:20], EXPECTED)


@pytest.mark.parametrize('outlier', [1e6, -9999, -3.4e38, np.inf, np.nan])
@pytest.mark.parametrize('low, high', [(0, 1), (-40, 85), (1e-6, 2e-6)])
def test_outlier_pixel_does_not_change_other_pixels(low, high, outlier, tmp_path):
    samples = (low + RAMP * (high - low)).astype(np.float32)
    samples[0, 0] = outlier
    Image.fromarray(samples).save(path := tmp_path / 'a.tif')
    np.testing.assert_array_equal(read_image(path, 'image')[1:], EXPECTED[1:])


@pytest.mark.parametrize('noise, side', [(5, 3), (0, 1)])
def test_small_object_keeps_its_contrast(noise, side):
    samples = np.random.default_rng(0).normal(7400, noise, (200, 200)).astype(np.uint16)
    samples[50 : 50 + side, 50 : 50 + side] = 9000
    pixels = decoding.map_intensities(samples, 'image')
    assert pixels[50, 50] == 255 and pixels[100:].max() < 10


@pytest.mark.parametrize(
    'intensity_range, expected', [('dtype', [4, 9, 16]), ((2000, 3000), [0, 51, 255])]
)
def test_fixed_ranges_do_not_depend_on_content(intensity_range, expected, tmp_path):
    Image.fromarray(np.array([[1000, 2200, 4100]], np.uint16)).save(path := tmp_path / 'a.png')
    assert read_image(path, intensity_range)[0, :, 0].tolist() == expected


def test_16_bit_color_keeps_channel_order_and_transparency(tmp_path):
    samples = np.zeros((8, 8, 4), np.uint16)
    samples[:, :4] = (4000, 800, 0, 65535)
    cv2.imwrite(path := str(tmp_path / 'a.png'), samples)
    assert read_image(path, 'image')[0, [0, 7]].tolist() == [[255, 51, 0], [255, 255, 255]]


def test_truncated_16_bit_color_is_rejected(tmp_path):
    samples = np.random.default_rng(0).integers(0, 4096, (40, 40, 3), np.uint16)
    (path := tmp_path / 'a.png').write_bytes(cv2.imencode('.png', samples)[1].tobytes()[:-900])
    with pytest.raises(UnreadableImageError):
        read_image(path, 'image')


@pytest.mark.parametrize('suffix', ['heic', 'avif', 'jpg', 'png', 'webp', 'tif'])
@pytest.mark.parametrize('orientation', [1, 2, 6])
def test_both_readers_return_the_same_upright_pixels(orientation, suffix, tmp_path):
    stored = EXPECTED.astype(np.uint8)
    Image.fromarray(stored).save(path := tmp_path / f'a.{suffix}', exif=make_exif(orientation))
    expected = {1: stored, 2: stored[:, ::-1], 6: np.rot90(stored, -1)}[orientation]
    np.testing.assert_allclose(read_image(path), expected, atol=12)
    np.testing.assert_array_equal(decoding.read_image(path), read_image(path))
    assert read_size(path) == expected.shape[1::-1]
    assert list(read_unlabeled(tmp_path).paths) == [str(path)]


@pytest.mark.parametrize(
    'configured, meta, expected',
    [
        ([0, 4095], None, (0, 4095)),
        (None, dict(config={}, intensity_range=[0, 1023]), (0, 1023)),
        (None, dict(config={}), 'dtype'),  # version 0.1.0
        (None, {}, 'dtype'),  # MMDetection
        ('image', {}, 'image'),
    ],
)
def test_resolve_intensity_range(configured, meta, expected):
    assert resolve_intensity_range(dict(intensity_range=configured), meta) == expected


@pytest.mark.parametrize('configured', ['image', 'auto', (5, 5), (0, np.inf), (0, 1, 2), 4095])
def test_invalid_or_conflicting_intensity_range_is_rejected(configured):
    with pytest.raises(UserError, match=r'data\.intensity_range'):
        resolve_intensity_range(dict(intensity_range=configured), dict(config={}))


@pytest.mark.parametrize(
    'offset, border, cluster',
    [(7400, None, 65535), (7400, 0, None), (30000, 0, 65535), (0, -9999, None), (0, None, 99999)],
)
def test_constant_outlier_regions_do_not_flatten_the_image(offset, border, cluster):
    samples = np.random.default_rng(0).uniform(offset, offset + 60, (80, 100)).astype(np.float32)
    if border is not None:
        samples[:4] = border
    if cluster is not None:
        samples[6:9, 6:9] = cluster
    samples[11, 50] = offset + 200  # a hot pixel
    pixels = decoding.map_intensities(samples, 'image').astype(int)
    assert np.ptp(pixels[14:]) > 160
    assert border is None or pixels[14:].min() - pixels[:4].max() > 40
    assert cluster is None or pixels[6:9, 6:9].min() - pixels[14:].max() > 40


def test_two_level_image_keeps_both_levels():
    samples = np.zeros((20, 20), np.uint16)
    samples[5:10, 5:10] = 65535
    np.testing.assert_array_equal(decoding.map_intensities(samples, 'image'), samples // 257)


def test_textured_hot_object_is_not_clipped():
    samples = np.random.default_rng(0).integers(7400, 7410, (40, 52), np.uint16)
    samples[:20] = 30000 + RAMP * 30000
    assert np.ptp(decoding.map_intensities(samples, 'image')[:20]) > 140
