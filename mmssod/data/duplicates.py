"""Finding copies and near-duplicates of validation images, under any file name."""

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress

import numpy as np
from tqdm import tqdm

from mmssod.data.files import compute_file_digest
from mmssod.data.fingerprints import compute_fingerprint
from mmssod.data.hash_index import HashIndex
from mmssod.data.images import UnreadableImageError, read_image

SAMPLE_BYTES = 1024
# Hamming distances, of 256 bits. The closest distinct images of NEU-DET are 30 bits apart, and
# their thumbnails differ by at least 36 levels.
MAX_SIMILAR_DISTANCE = 24
MAX_COPY_DISTANCE = 48
MAX_COPY_THUMBNAIL_DIFFERENCE = 20
PAIR_BATCH_SIZE = 4096


class NearDuplicateIndex:
    """Finds copies (same bytes, re-encoded or resized) and similar images (same scene).

    Picklable, for loader workers.

    Args:
        paths: The indexed files.
        fingerprints: One per path.

    Attributes:
        matches_similar: Per indexed image, whether `find_originals` matches similar images as
            well as copies.
    """

    def __init__(self, paths: Sequence[str], fingerprints: np.ndarray) -> None:
        self._paths, self._fingerprints = paths, fingerprints
        self._path_indices = {path: index for index, path in enumerate(paths)}
        self._digest_indices = {
            int(fingerprints['digest'][index]): index
            for index in np.flatnonzero(~fingerprints['is_blank'])[::-1].tolist()
        }
        self._hash_index = HashIndex(fingerprints['hash'])
        self.matches_similar = np.zeros(len(paths), bool)

    def find_pairs(self, fingerprints: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the query index, the indexed image's index and `is_copy` of each match."""
        queries, targets, distances = self._hash_index.find_pairs(
            fingerprints['hash'], MAX_COPY_DISTANCE
        ).T
        is_copy = np.zeros(len(queries), bool)
        for start in range(0, len(queries), PAIR_BATCH_SIZE):
            batch = slice(start, start + PAIR_BATCH_SIZE)
            difference = fingerprints['thumbnail'][queries[batch]].astype(np.int16)
            difference -= self._fingerprints['thumbnail'][targets[batch]]
            is_copy[batch] = np.abs(difference).max((1, 2)) <= MAX_COPY_THUMBNAIL_DIFFERENCE
        is_match = is_copy | (distances <= MAX_SIMILAR_DISTANCE)
        digests = fingerprints['digest'].tolist()
        identical_indices = np.array(
            [self._digest_indices.get(digest, -1) for digest in digests], np.int64
        )
        duplicate_indices = np.flatnonzero(identical_indices >= 0)
        return (
            np.concatenate([queries[is_match], duplicate_indices]),
            np.concatenate([targets[is_match], identical_indices[duplicate_indices]]),
            np.concatenate([is_copy[is_match], np.ones(len(duplicate_indices), bool)]),
        )

    def find_originals(self, paths: Sequence[str], fingerprints: np.ndarray) -> list[str | None]:
        """Return, for each path, the indexed file that it duplicates, or None."""
        queries, targets, is_copy = self.find_pairs(fingerprints)
        is_match = is_copy | self.matches_similar[targets]
        originals = dict(zip(queries[is_match].tolist(), targets[is_match].tolist()))
        indices = (
            self._path_indices.get(path, originals.get(index)) for index, path in enumerate(paths)
        )
        return [None if index is None else self._paths[index] for index in indices]

    def find_original(self, path: str) -> str | None:
        """Return the indexed file that `path` duplicates, or None."""
        return self.find_originals([path], compute_fingerprint(path))[0]


class ExactDuplicateIndex:
    """Finds files with the same path or bytes, for `data.split_version=1`. Picklable.

    The file size and a sample from the middle rule out nearly all files, so few are read whole.
    Single-color images, such as black frames and placeholders, do not count as copies.
    """

    def __init__(self, originals: Iterable[str]) -> None:
        self._paths = dict.fromkeys(originals)  # ordered, so that messages are repeatable
        # Files by the values of their first keys. A group is split when a query first reaches it.
        self._groups: dict[tuple[Hashable, ...], list[str]] = {(): list(self._paths)}

    def find_originals(self, paths: Sequence[str], fingerprints: np.ndarray) -> list[str | None]:
        """As `NearDuplicateIndex.find_originals`, but without reading `fingerprints`."""
        progress = tqdm(paths, 'Finding duplicates', delay=2, leave=False, disable=None)
        return list(map(self.find_original, progress))

    def find_original(self, path: str) -> str | None:
        """Return the indexed file with the same path or bytes; None if `path` is unreadable."""
        if path in self._paths:
            return path
        keys: tuple[Hashable, ...] = ()
        with suppress(OSError):  # the image reader reports the error
            for get_key in (os.path.getsize, _read_middle_bytes, compute_file_digest):
                self._split_group(keys, get_key)
                if (keys := (*keys, get_key(path))) not in self._groups or not keys[0]:
                    return None
            return None if _is_blank(path) else self._groups[keys][-1]
        return None

    def _split_group(self, keys: tuple[Hashable, ...], get_key: Callable[[str], Hashable]) -> None:
        for indexed_path in self._groups[keys]:
            with suppress(OSError):
                self._groups.setdefault((*keys, get_key(indexed_path)), []).append(indexed_path)
        self._groups[keys] = []


def _is_blank(path: str) -> bool:
    try:
        pixels = read_image(path)
    except UnreadableImageError:
        return False
    return bool((pixels == pixels[0, 0]).all())


def _read_middle_bytes(path: str) -> bytes:
    with open(path, 'rb', buffering=0) as file:
        file.seek(os.path.getsize(path) // 2)
        return file.read(SAMPLE_BYTES)
