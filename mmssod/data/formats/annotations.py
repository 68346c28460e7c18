"""The types that the format readers produce and that their callers receive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from mmssod.data.formats.directory_cache import DirectoryCache
from mmssod.data.image_set import ImageSet
from mmssod.data.problems import DataIssue


@dataclass(frozen=True)
class ParseResult:
    """The training or validation split of a source.

    An unreadable image stays in `images` and is listed in `problems`. Only such an image can have
    the size 0 x 0.
    """

    images: ImageSet
    dropped: int = 0  # number of boxes without area
    problems: list[DataIssue] = field(default_factory=list)
    unverified: Sequence[int] = ()  # indices of the images whose integrity check needs decoding
    implicit_negatives: Sequence[str] = ()  # paths of the images without a label file


@dataclass(frozen=True)
class ReaderOptions:
    """The reader options and the shared state of one `read_annotation_dataset` call."""

    images: str | None = None
    size_mismatch: str | None = None  # 'scale' or 'keep'
    exif: str | None = None  # 'applied' or 'ignored'
    source_directory: str | None = None  # the search scope for images, if the source is a directory
    directory_cache: DirectoryCache = field(default_factory=DirectoryCache)


@dataclass
class Annotations:
    """Boxes as parsed, before they are validated against the image files."""

    paths: list[str]
    sources: Sequence[str]  # each image's annotation file; '' for a YOLO image without one
    sizes: ArrayLike  # (images, 2) as declared; 0 if undeclared
    classes: Sequence[str]
    box_images: ArrayLike
    boxes: ArrayLike  # x1 y1 x2 y2
    labels: ArrayLike
    normalized: bool = False  # coordinates are fractions of the image size
    ids: np.ndarray | None = None
    areas: ArrayLike = np.nan  # NaN if undeclared
    crowd: ArrayLike = False
    difficult: ArrayLike = False
    exif: str | None = None  # the annotation tool's EXIF handling, if it is known
    problems: list[DataIssue] = field(default_factory=list)

    def select_images(self, mask: Sequence[bool]) -> 'Annotations':
        """Return the images for which `mask` is true, with their boxes."""
        image_mask = np.asarray(mask, bool)
        indices = np.flatnonzero(image_mask).tolist()
        box_images = np.asarray(self.box_images, np.int64)
        box_mask = image_mask[box_images]
        columns = {
            name: np.broadcast_to(getattr(self, name), box_mask.shape)[box_mask]
            for name in ('labels', 'areas', 'crowd', 'difficult')
        }
        return replace(
            self,
            paths=[self.paths[index] for index in indices],
            sources=[self.sources[index] for index in indices],
            sizes=np.reshape(self.sizes, (-1, 2))[image_mask],
            ids=None if self.ids is None else self.ids[image_mask],
            box_images=(np.cumsum(image_mask) - 1)[box_images[box_mask]],
            boxes=np.reshape(self.boxes, (-1, 4))[box_mask],
            **columns,
        )


@dataclass(frozen=True)
class AnnotationSubset:
    """A lazily parsed set of annotated images with one split.

    Attributes:
        name: Its name in messages.
        split: 'train', 'val', 'test', or '' if its name implies none.
        directory: The directory of the file or files that define it.
        read: Parses it.
        kind: 'file' for one annotation file, 'directory' for one label file per image, and
            'declared' for a subset that a data.yaml, an obj.data or an ImageSets list defines.
        files: The annotation, list and configuration files that define it.
        format: The value of the `format` option that selects it.
    """

    name: str
    split: str
    directory: str
    read: Callable[[], Annotations]
    kind: Literal['file', 'directory', 'declared'] = 'file'
    files: Sequence[str] = ()
    format: str = ''


def parse_float(value: object) -> float:
    """Return `value` as a float, or NaN if it is not numeric."""
    try:
        return float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return np.nan


def parse_flag(value: object) -> bool:
    return bool(value) and str(value).strip().lower() in ('1', '1.0', 'true', 'yes')


def to_integer_sizes(declared_sizes: ArrayLike) -> np.ndarray:
    """Return declared sizes as (images, 2) integers, with 0 x 0 for invalid ones."""
    sizes = np.asarray(declared_sizes, float).reshape(-1, 2)
    is_valid = ((sizes >= 1) & (sizes < 2**30)).all(1, keepdims=True)
    return np.where(is_valid, sizes, 0).round().astype(np.int32)
