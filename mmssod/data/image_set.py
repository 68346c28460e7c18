"""Images and their boxes as a few flat arrays.

Arrays hold no Python objects, so loader workers share them instead of copying them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise

import numpy as np

_ENCODING, _ERRORS = 'utf-8', 'surrogatepass'  # round-trips any name that the OS returns


def compute_offsets(counts: np.ndarray | Sequence[int]) -> np.ndarray:
    """Return the (N + 1,) exclusive prefix sums of the (N,) `counts`."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, start + count)` for (N,) `starts` and `counts`."""
    offsets = compute_offsets(counts)
    return np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])


class PackedPaths:
    """A list of file paths packed into one byte string."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        buffer, end_offsets, path_iterator = bytearray(), [np.zeros(1, np.int64)], iter(paths)
        while batch := list(islice(path_iterator, 8192)):
            encoded = [str(path).encode(_ENCODING, _ERRORS) for path in batch]
            end_offsets.append(len(buffer) + np.cumsum(list(map(len, encoded)), dtype=np.int64))
            buffer += b''.join(encoded)
        self._buffer = buffer
        self._offsets = np.concatenate(end_offsets)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> str:
        index = range(len(self))[index]
        start, end = self._offsets[index : index + 2].tolist()
        return self._buffer[start:end].decode(_ENCODING, _ERRORS)

    def __iter__(self) -> Iterator[str]:
        for batch_start in range(0, len(self), 8192):
            for start, end in pairwise(self._offsets[batch_start : batch_start + 8193].tolist()):
                yield self._buffer[start:end].decode(_ENCODING, _ERRORS)


@dataclass(frozen=True)
class ImageSet:
    """Images with their boxes. An unlabeled set has no classes and no boxes.

    Sizes and boxes are in pixels of the upright image, after any EXIF rotation. Image `i`
    has rows `offsets[i]:offsets[i + 1]` of the per-box arrays.
    """

    paths: PackedPaths
    sizes: np.ndarray  # (images, 2) int32 width and height; 0 where unknown
    ids: np.ndarray  # (images,) int64: the file's image ids if they are unique integers
    offsets: np.ndarray  # (images + 1,) int64
    classes: tuple[str, ...] = ()
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))  # float64 x1 y1 x2 y2
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    areas: np.ndarray = field(default_factory=lambda: np.zeros(0))  # the mask's, else the box's
    crowd: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    difficult: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))

    def __len__(self) -> int:
        return len(self.paths)

    def get_rows(self, index: int) -> slice:
        """Return the slice of the per-box arrays that belongs to the image at `index`."""
        return slice(self.offsets[index], self.offsets[index + 1])

    @property
    def box_images(self) -> np.ndarray:
        """For each box, the index of its image."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def select(self, indices: np.ndarray | Sequence[int]) -> 'ImageSet':
        """Return the images at `indices`, in that order."""
        indices = np.asarray(indices, np.int64)
        counts = self.offsets[indices + 1] - self.offsets[indices]
        rows = concatenate_ranges(self.offsets[indices], counts)
        return ImageSet(
            PackedPaths(self.paths[index] for index in indices),
            self.sizes[indices],
            self.ids[indices],
            compute_offsets(counts),
            self.classes,
            self.boxes[rows],
            self.labels[rows],
            self.areas[rows],
            self.crowd[rows],
            self.difficult[rows],
        )
