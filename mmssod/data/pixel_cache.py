"""A size-bounded disk cache of decoded images, from which tiles are read by memory mapping."""

import hashlib
import os
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from mmssod.data.decoding import IntensityRange
from mmssod.utils.cache_directory import evict_files

MAX_CACHE_BYTES = 8 * 2**30
MAX_FREE_SPACE_FRACTION = 0.5
# The sampler shuffles tiles within groups of images of this decoded size. Several groups are in
# use at a time: labeled and unlabeled, and at the end of a group also the next one.
GROUP_BYTES = MAX_CACHE_BYTES // 5


def get_cache_directory() -> Path:
    return user_cache_path('mmssod') / 'pixels'


def read_cached_pixels(
    path: str, intensity_range: IntensityRange, decode: Callable[[], np.ndarray]
) -> np.ndarray:
    """Return `decode()`, memory-mapped if it is cached. Processes may share the cache.

    Args:
        path: The image file. Its entry is invalid once the file changes.
        intensity_range: The one that `decode` uses.
        decode: Returns the file's (H, W, 3) pixels.

    Raises:
        OSError: If `path` cannot be accessed.
    """
    file_stat = os.stat(path)
    key = (os.path.abspath(path), file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns)
    digest = hashlib.sha256(ascii((key, intensity_range)).encode()).hexdigest()
    entry = get_cache_directory() / f'{digest}.npy'
    if (pixels := _memory_map_entry(entry)) is not None:
        return pixels
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Workers and ranks need the same image at the same time, and only one should decode it.
        with FileLock(entry.with_name(f'{digest[:2]}.lock')):
            if (pixels := _memory_map_entry(entry)) is None:
                _write_entry(entry, pixels := decode())
    except OSError as error:
        warnings.warn(
            f'The tile cache {entry.parent} is not writable ({error.strerror}), so an image is '
            'decoded for every tile: set XDG_CACHE_HOME to a directory with free space.',
            stacklevel=1,
        )
    return decode() if pixels is None else pixels


def _memory_map_entry(entry: Path) -> np.ndarray | None:
    try:
        os.utime(entry)
        return np.load(entry, mmap_mode='r')
    except (OSError, ValueError, EOFError):  # absent, evicted or truncated
        return None


def _write_entry(entry: Path, pixels: np.ndarray) -> None:
    def get_limit(cached_bytes: int) -> float:
        available_bytes = cached_bytes + shutil.disk_usage(entry.parent).free
        return min(MAX_CACHE_BYTES, MAX_FREE_SPACE_FRACTION * available_bytes) - pixels.nbytes

    evict_files(entry.parent.glob('*.npy'), get_limit)
    with NamedTemporaryFile(dir=entry.parent, suffix='.npy', delete_on_close=False) as file:
        np.save(file, pixels)
        file.flush()
        os.fsync(file.fileno())
        os.replace(file.name, entry)
