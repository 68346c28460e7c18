import numpy as np
import pytest
from PIL import ExifTags, Image

from mmssod.data import images, pixel_cache
from mmssod.data.images import UnreadableImageError, read_image, read_size
from mmssod.data.tile_paths import format_tile_path


@pytest.fixture(autouse=True)
def decoded_paths(monkeypatch, tmp_path):
    """Cache images of every size under `tmp_path`, and record each decoding."""
    paths, decode_file = [], images._decode_file
    monkeypatch.setattr(pixel_cache, 'get_cache_directory', lambda: tmp_path / 'cache')
    monkeypatch.setattr(images, 'MIN_CACHED_PIXELS', 0)
    monkeypatch.setattr(
        images, '_decode_file', lambda path, *args: paths.append(path) or decode_file(path, *args)
    )
    return paths


def write_image(path, seed=0, **options):
    pixels = np.random.default_rng(seed).integers(256, size=(80, 100, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, **options)
    return str(path), pixels[..., ::-1]


def read_tile(path, window=(10, 20, 50, 45)):
    return read_image(format_tile_path(path, window))


def test_file_is_decoded_once_for_all_its_tiles(tmp_path, decoded_paths):
    path, pixels = write_image(tmp_path / 'a#1.png')
    for x in range(0, 60, 10):
        tile = read_tile(path, (x, 5, x + 40, 35))
        np.testing.assert_array_equal(tile, pixels[5:35, x : x + 40])
        tile[:] = 0  # must not reach the cache
    assert decoded_paths == [path]
    assert read_size(format_tile_path(path, (0, 5, 40, 35))) == (40, 30)


def test_windows_refer_to_the_upright_image(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path, pixels = write_image(tmp_path / 'a.png', exif=exif)
    np.testing.assert_array_equal(read_tile(path, (0, 60, 40, 100)), np.rot90(pixels, -1)[60:, :40])
    with pytest.raises(UnreadableImageError, match='80 x 100 pixels lack the tile'):
        read_tile(path, (60, 0, 100, 40))


def test_changed_file_or_a_truncated_entry_is_decoded_again(tmp_path):
    path, _ = write_image(tmp_path / 'a.png')
    read_tile(path)
    _, pixels = write_image(path, seed=1, compress_level=0)
    np.testing.assert_array_equal(read_tile(path), pixels[20:45, 10:50])
    for entry in (tmp_path / 'cache').glob('*.npy'):
        entry.write_bytes(entry.read_bytes()[:500])
    np.testing.assert_array_equal(read_tile(path), pixels[20:45, 10:50])


def test_cache_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(pixel_cache, 'MAX_CACHE_BYTES', 60_000)
    for seed in range(5):
        read_tile(write_image(tmp_path / f'{seed}.png', seed)[0])
    assert len(list((tmp_path / 'cache').glob('*.npy'))) == 2


def test_unwritable_cache_gives_a_warning(tmp_path):
    (tmp_path / 'cache').write_text('a file instead of the directory')
    path, pixels = write_image(tmp_path / 'a.png')
    with pytest.warns(UserWarning, match='XDG_CACHE_HOME'):
        np.testing.assert_array_equal(read_tile(path), pixels[20:45, 10:50])
