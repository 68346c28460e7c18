import io
import os
import pickle

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from mmssod.data.formats import read_unlabeled
from mmssod.data.images import UnreadableImageError, find_unreadable_images, read_image, read_size
from tests.annotation_files import write_file

NOISE = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)


@pytest.mark.parametrize('options', [{}, dict(progressive=True)])
@pytest.mark.parametrize('mode', ['RGB', 'L'])
def test_read_image_matches_opencv_for_jpeg(mode, options, tmp_path):
    Image.fromarray(NOISE).convert(mode).save(path := tmp_path / 'a.jpg', **options)
    np.testing.assert_array_equal(read_image(path), cv2.imread(str(path)))


@pytest.mark.parametrize('suffix', ['jpg', 'png', 'webp', 'tif'])
@pytest.mark.parametrize('orientation', range(10))
def test_exif_rotation_matches_pillow(orientation, suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(NOISE).save(path := tmp_path / f'a.{suffix}', exif=exif)
    with path.open('rb') as file:
        upright = ImageOps.exif_transpose(Image.open(file))
    pixels = read_image(path)
    np.testing.assert_allclose(pixels[..., ::-1], np.asarray(upright), atol=2)
    assert read_size(path) == upright.size
    assert pixels.flags.c_contiguous and pixels.flags.writeable


@pytest.mark.parametrize(
    ('mode', 'color', 'suffix', 'bgr'),
    [
        ('CMYK', (0, 255, 255, 0), 'jpg', (0, 0, 255)),
        ('RGBA', (255, 0, 0, 255), 'png', (0, 0, 255)),
        ('RGBA', (255, 0, 0, 0), 'png', (255, 255, 255)),
        ('LA', (0, 128), 'png', (127, 127, 127)),
        ('P', (10, 20, 30), 'gif', (30, 20, 10)),
        ('1', 1, 'bmp', (255, 255, 255)),
        ('I;16', 100 * 257, 'png', (100, 100, 100)),
        ('I;16', 100 * 257, 'tif', (100, 100, 100)),
        ('F', 0.2, 'tif', (51, 51, 51)),
    ],
)
def test_read_image_converts_each_mode_to_bgr(mode, color, suffix, bgr, tmp_path):
    Image.new(mode, (1, 1), color).save(tmp_path / f'a.{suffix}')
    pixels = read_image((tmp_path / f'a.{suffix}').rename(tmp_path / 'misnamed.jpeg'))
    assert (pixels.shape, pixels.dtype) == ((1, 1, 3), np.uint8)
    np.testing.assert_allclose(pixels[0, 0], bgr, atol=1)


def test_read_image_maps_16_bit_color_to_uint8(tmp_path):
    cv2.imwrite(str(tmp_path / 'a.png'), NOISE.astype(np.uint16) * 257)
    np.testing.assert_array_equal(read_image(tmp_path / 'a.png'), NOISE)


def encode_image(format, **options):
    Image.fromarray(NOISE).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def test_corrupt_images_are_detected_and_rejected(tmp_path):
    with_thumbnail = encode_image('JPEG', comment=encode_image('JPEG'))
    corrupt_files = {
        f'truncated.{format}': encode_image(format)[:-300]
        for format in ('jpeg', 'png', 'bmp', 'webp')
    }
    corrupt_files.update(
        {'empty.jpg': b'', 'page.jpg': b'<html>', 'head.jpg': encode_image('JPEG')[:100]}
    )
    corrupt_files.update(
        {'thumb.jpg': with_thumbnail[:-200], 'zeros.jpg': encode_image('JPEG')[:-300] + bytes(300)}
    )
    valid_files = {
        'video.jpg': encode_image('JPEG') + b'a film',
        'exif.jpg': encode_image('JPEG', exif=b'Exif\0\0?'),
    }
    for name, data in {**corrupt_files, **valid_files}.items():
        write_file(tmp_path / name, data)
    (tmp_path / 'gone.jpg').symlink_to('nowhere')
    reasons = {
        os.path.basename(path): reason
        for path, reason in find_unreadable_images(read_unlabeled(tmp_path))
    }
    assert set(reasons) == {*corrupt_files, 'gone.jpg'}
    assert 'missing' in reasons['gone.jpg'] and 'empty' in reasons['empty.jpg']
    for name in reasons:
        with pytest.raises(UnreadableImageError, match=name) as exception_info:
            read_image(tmp_path / name)
    assert str(pickle.loads(pickle.dumps(exception_info.value))) == str(
        exception_info.value
    )  # for loader workers
    assert [read_image(tmp_path / name).shape for name in valid_files] == [NOISE.shape] * 2
