"""Image fingerprints: a digest of the file, a perceptual hash and a thumbnail."""

import hashlib
import os
import sqlite3
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import imagehash
import numpy as np
from PIL import Image
from platformdirs import user_cache_path
from tqdm import tqdm

from mmssod.data.decoding import apply_orientation
from mmssod.data.images import UnreadableImageError, read_header, read_image

THUMBNAIL_SIDE = 32
HASH_SIDE = 16
FINGERPRINT = np.dtype(
    [
        ('digest', '<i8'),  # Of the file's bytes, or of its base name if `is_blank`.
        ('hash', 'u1', HASH_SIDE**2 // 8),  # pHash; all zeros if the thumbnail is flat.
        ('is_blank', '?'),  # A single color or unreadable, so the content identifies nothing.
        ('thumbnail', 'u1', (THUMBNAIL_SIDE, THUMBNAIL_SIDE)),
    ]
)
MAX_FLAT_RANGE = 2  # The hash of a thumbnail with a lower intensity range is rounding noise.
BATCH_SIZE = 512
MIN_CACHED_BYTES = 16 * 2**20  # Smaller sets decode in about a second.
CACHE_NAME = 'fingerprints-v1.sqlite'  # Change the version along with the computation.


def compute_digest(data: bytes) -> int:
    """Return the first 64 bits of the SHA-256 of `data` as a signed integer."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], signed=True)


def get_file_size(path: str) -> int:
    """Return the size in bytes, or 0 for a missing file, which the image reader reports."""
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def compute_fingerprint(path: str) -> np.ndarray:
    """Return the `FINGERPRINT` of one image file as an array of shape (1,)."""
    fingerprint = np.zeros(1, FINGERPRINT)
    fingerprint['digest'] = compute_digest(os.fsencode(os.path.basename(path)))
    fingerprint['is_blank'] = True
    with suppress(UnreadableImageError, OSError):
        pixels = _read_grayscale(path)
        if np.ptp(pixels):
            with open(path, 'rb') as file:
                fingerprint['digest'] = compute_digest(file.read())
            fingerprint['is_blank'] = False
            fingerprint['thumbnail'], fingerprint['hash'] = compute_thumbnail_and_hash(pixels)
    return fingerprint


def compute_thumbnail_and_hash(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `thumbnail` and `hash` fields for (height, width) uint8 grayscale `pixels`."""
    size = (2 * THUMBNAIL_SIDE, 2 * THUMBNAIL_SIDE)
    image = Image.fromarray(pixels).resize(size, Image.Resampling.LANCZOS, reducing_gap=3)
    thumbnail = np.asarray(image.reduce(2))
    bits = imagehash.phash(image, HASH_SIDE).hash & (np.ptp(thumbnail) > MAX_FLAT_RANGE)
    return thumbnail, np.packbits(bits)


def _read_grayscale(path: str) -> np.ndarray:
    """Decode upright. A JPEG is decoded at a reduced scale, which is several times faster."""
    header = read_header(path)
    if not header.jpeg_frame:
        pixels = read_image(path, intensity_range='image')
        return np.asarray(Image.fromarray(pixels[..., ::-1]).convert('L'))
    with Image.open(path, formats=['JPEG']) as image:
        image.draft('L', (4 * THUMBNAIL_SIDE, 4 * THUMBNAIL_SIDE))
        pixels = np.asarray(image.convert('L'))
    return apply_orientation(pixels, header.orientation)


def compute_fingerprints(paths: Sequence[str]) -> np.ndarray:
    """Return one `FINGERPRINT` per path. Large sets are cached in the user's cache directory."""
    fingerprints = np.zeros(len(paths), FINGERPRINT)
    use_cache = sum(map(get_file_size, paths)) >= MIN_CACHED_BYTES
    progress = tqdm(desc='Hashing images', total=len(paths), delay=2, leave=False, disable=None)
    with progress, ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as executor:
        for start in range(0, len(paths), BATCH_SIZE):
            batch = paths[start : start + BATCH_SIZE]
            keys = list(map(_get_cache_key, batch)) if use_cache else [b''] * len(batch)
            cached_entries = _read_cache(keys) if use_cache else {}
            uncached_indices = [
                index for index, key in enumerate(keys) if key not in cached_entries
            ]
            results = fingerprints[start : start + len(batch)]
            for index, key in enumerate(keys):
                if key in cached_entries:
                    results[index : index + 1] = np.frombuffer(cached_entries[key], FINGERPRINT)
            new_fingerprints = executor.map(
                compute_fingerprint, [batch[index] for index in uncached_indices]
            )
            for index, fingerprint in zip(uncached_indices, new_fingerprints):
                results[index : index + 1] = fingerprint
            if use_cache:
                readable_indices = (
                    index for index in uncached_indices if not results['is_blank'][index]
                )
                _write_cache({keys[index]: results[index].tobytes() for index in readable_indices})
            progress.update(len(batch))
    return fingerprints


def _get_cache_key(path: str) -> bytes:
    try:
        file_stat = os.stat(path)
    except OSError:
        return b''
    version = (file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns)
    return os.fsencode(f'{os.path.abspath(path)}{version}')


def _connect_cache() -> sqlite3.Connection:
    connection = sqlite3.connect(user_cache_path('mmssod', ensure_exists=True) / CACHE_NAME)
    connection.execute('CREATE TABLE IF NOT EXISTS fingerprints (key BLOB PRIMARY KEY, value BLOB)')
    return connection


# The cache only saves time, so a read-only, full or locked one is not an error.
def _read_cache(keys: Sequence[bytes]) -> dict[bytes, bytes]:
    with suppress(OSError, sqlite3.Error), closing(_connect_cache()) as connection:
        query = f'SELECT key, value FROM fingerprints WHERE key IN ({",".join("?" * len(keys))})'
        return dict(connection.execute(query, keys))
    return {}


def _write_cache(entries: dict[bytes, bytes]) -> None:
    with suppress(OSError, sqlite3.Error), closing(_connect_cache()) as connection, connection:
        connection.executemany('REPLACE INTO fingerprints VALUES (?, ?)', entries.items())


def compute_file_keys(paths: Iterable[str]) -> np.ndarray:
    """Return a digest of each file's base name and size, which requires no decoding."""
    names = (os.fsencode(f'{os.path.basename(path)}/{get_file_size(path)}') for path in paths)
    return np.fromiter(map(compute_digest, names), np.int64)
