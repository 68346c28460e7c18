"""Validating parsed boxes against the image files: actual size, EXIF rotation and bounds."""

import os
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmssod.data.classes import is_background_name
from mmssod.data.files import map_files
from mmssod.data.formats.annotations import (
    Annotations,
    ParseResult,
    ReaderOptions,
    to_integer_sizes,
)
from mmssod.data.image_set import ImageSet, PackedPaths, compute_offsets
from mmssod.data.images import ORIENTATIONS, ImageHeader, UnreadableImageError, read_header
from mmssod.data.problems import DataIssue, format_count, format_truncated_list
from mmssod.errors import UserError
from mmssod.utils.containers import group_by_key

Size = tuple[int, int]
_MAX_OVERFLOW_RATIO = 1.05  # a box that exceeds a size by more than this rules that size out
_CLIPPING_TOLERANCE = 1.5  # pixels that rounding and 1-based coordinates can add
_IMPLICIT_NEGATIVES_MESSAGE = 'taken as having no objects, having no label file: '


def validate_annotations(annotations: Annotations, options: ReaderOptions) -> ParseResult:
    """Convert boxes to upright pixel coordinates, clip them, and drop empty and duplicate ones."""
    image_count = len(annotations.paths)
    negatives = [path for path, source in zip(annotations.paths, annotations.sources) if not source]
    problems = report_implicit_negatives(annotations.problems, negatives)
    box_images = np.asarray(annotations.box_images, np.int64)
    order = np.argsort(box_images, kind='stable')

    def get_column(values: object, dtype: type) -> np.ndarray:
        return np.broadcast_to(np.asarray(values, dtype), order.shape)[order]

    box_images, areas = box_images[order], get_column(annotations.areas, float)
    boxes = np.asarray(annotations.boxes, float).reshape(-1, 4)[order]
    boxes[~np.isfinite(boxes).all(1)] = 0
    is_reversed = (boxes[:, 2:] < boxes[:, :2]).any(1)
    boxes[is_reversed] = np.sort(boxes[is_reversed].reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    offsets = compute_offsets(np.bincount(box_images, minlength=image_count))

    declared_sizes = to_integer_sizes(annotations.sizes)
    headers = declared_sizes.tolist()
    results = map_files(_try_read_header, annotations.paths, 'Reading image sizes')
    for index, header in enumerate(results):
        if isinstance(header, DataIssue):
            problems.append(header)
            header = ImageHeader(*headers[index])
        headers[index] = header
    sizes = np.array([header.size for header in headers], np.int32).reshape(-1, 2)

    if not annotations.normalized and 0 < boxes.max(initial=0) <= 2 and sizes.max() > 32:
        raise UserError(
            f'The boxes in {annotations.sources[box_images[0]]} look like normalized coordinates, '
            'from 0 to 1; export them in pixels, or as YOLO.'
        )
    is_rotated = np.array([header.orientation > 1 for header in headers], bool)
    if annotations.normalized:
        is_upright = (sizes.all(1) & ~is_rotated)[box_images]
        boxes[is_upright] *= np.tile(sizes[box_images[is_upright]], 2)
    is_resized = declared_sizes.all(1) & (declared_sizes != sizes).any(1)
    ambiguous_images = []
    for index in np.flatnonzero((is_rotated | is_resized) & (np.diff(offsets) > 0)).tolist():
        rows, (width, height) = slice(*offsets[index : index + 2]), declared_sizes[index].tolist()
        image = annotations.paths[index], headers[index], (width, height), boxes[rows], areas[rows]
        reference_size = (1, 1) if annotations.normalized else None
        ambiguous_images.append(_AmbiguousImage(*image, reference_size=reference_size))
    options = replace(options, exif=options.exif or annotations.exif)
    problems += _transform_boxes(ambiguous_images, options)

    upper_bounds = np.tile(np.where(sizes > 0, sizes, np.inf), 2)[box_images]
    clipped = np.clip(boxes, 0, upper_bounds)
    extents = clipped[:, 2:] - clipped[:, :2]
    has_area = (extents > 0).all(1)
    labels, crowd = get_column(annotations.labels, np.int64), get_column(annotations.crowd, bool)
    classes, labels = _normalize_classes(annotations, labels, has_area)
    difficult = get_column(annotations.difficult, bool)
    is_duplicate = has_area & _find_duplicate_rows(box_images, labels, crowd, difficult, *boxes.T)
    keep_mask = has_area & ~is_duplicate
    is_clipped = (np.abs(clipped - boxes) > _CLIPPING_TOLERANCE).any(1)
    for mask, action in (
        (~has_area, 'dropped, having no area inside the image'),
        (is_duplicate, 'dropped as repeated (exact duplicates)'),
        (keep_mask & is_reversed, 'had reversed corners, which are swapped'),
        (keep_mask & is_clipped, "clipped to the image's edge"),
    ):
        for index, count in zip(*np.unique(box_images[mask], return_counts=True)):
            message = (
                f'{format_count(int(count), "box", "boxes")} of {annotations.paths[index]} {action}'
            )
            problems.append(DataIssue(annotations.sources[index], message))
    if image_count:
        problems += _report_case_variants(classes, annotations.sources[0])

    images = ImageSet(
        PackedPaths(annotations.paths),
        sizes,
        np.arange(image_count) if annotations.ids is None else annotations.ids,
        compute_offsets(np.bincount(box_images[keep_mask], minlength=image_count)),
        classes,
        clipped[keep_mask],
        labels[keep_mask],
        np.where(np.isfinite(areas) & (areas > 0), areas, extents.prod(1))[keep_mask],
        crowd[keep_mask],
        difficult[keep_mask],
    )
    unverified = [index for index, header in enumerate(headers) if not header.has_end_marker]
    return ParseResult(images, int((~has_area).sum()), problems, unverified, negatives)


def make_unreadable_issue(path: str, reason: str) -> DataIssue:
    return DataIssue(path, f'cannot be read: {reason}')


def _try_read_header(path: str) -> ImageHeader | DataIssue:
    try:
        return read_header(path)
    except UnreadableImageError as error:
        return make_unreadable_issue(path, error.reason)


def _normalize_classes(
    annotations: Annotations, labels: np.ndarray, has_area: np.ndarray
) -> tuple[tuple[str, ...], np.ndarray]:
    """Merge names that are equal in NFC, and remove background classes that have no boxes."""
    used_labels = set(np.unique(labels[has_area]).tolist())
    label_by_name: dict[str, int] = {}
    new_labels = np.zeros(len(annotations.classes) + 1, np.int64)  # an empty box may have no class
    for label, name in enumerate(annotations.classes):
        if label in used_labels or not is_background_name(name):
            name = unicodedata.normalize('NFC', name)
            new_labels[label] = label_by_name.setdefault(name, len(label_by_name))
    return tuple(label_by_name), new_labels[labels]


def _find_duplicate_rows(*columns: np.ndarray) -> np.ndarray:
    """Return the mask of the rows that equal an earlier row in every column."""
    order = np.lexsort(columns[::-1])
    is_duplicate = np.zeros(len(order), bool)
    is_duplicate[order[1:]] = np.all(
        [column[order[1:]] == column[order[:-1]] for column in columns], 0
    )
    return is_duplicate


def report_implicit_negatives(
    problems: Iterable[DataIssue], paths: Sequence[str]
) -> list[DataIssue]:
    """Return `problems`, with any report of images without a label file replaced by `paths`."""
    names_by_directory = group_by_key(map(os.path.split, paths))
    return [
        *(
            problem
            for problem in problems
            if not problem.message.startswith(_IMPLICIT_NEGATIVES_MESSAGE)
        ),
        *(
            DataIssue(directory, _IMPLICIT_NEGATIVES_MESSAGE + format_truncated_list(names))
            for directory, names in names_by_directory.items()
        ),
    ]


def _report_case_variants(classes: tuple[str, ...], source: str) -> list[DataIssue]:
    case_variants = group_by_key((name.casefold(), repr(name)) for name in classes)
    return [
        DataIssue(
            source,
            f'the classes {format_truncated_list(names)} differ only by case, and stay separate',
        )
        for names in case_variants.values()
        if len(names) > 1
    ]


@dataclass
class _AmbiguousImage:
    """An image that has an EXIF rotation, or is not of its declared size."""

    path: str
    header: ImageHeader
    declared_size: Size  # 0 x 0 if there is none
    boxes: np.ndarray  # views, changed in place
    areas: np.ndarray
    reference_size: Size | None = None  # the size that the boxes refer to, if not the image's own
    exif: str | None = None  # the annotation tool's EXIF handling, as inferred from this image

    @property
    def stored_size(self) -> Size:
        return self.header.width, self.header.height

    @property
    def size_description(self) -> str:
        return 'is {}x{} but declared {}x{}'.format(*self.header.size, *self.declared_size)

    def are_boxes_within(self, size: Size) -> bool:
        return bool((self.boxes[:, 2:] <= np.multiply(size, _MAX_OVERFLOW_RATIO)).all())


def _transform_boxes(images: list[_AmbiguousImage], options: ReaderOptions) -> list[DataIssue]:
    """Transform the boxes to the upright, full-size images, and report each transformation."""
    # Boxes that fit the image but not its declared size prove that size wrong, wherever it occurs.
    size_conflicts = {
        (image.declared_size, image.header.size)
        for image in images
        if image.are_boxes_within(image.header.size)
        and not image.are_boxes_within(image.declared_size)
    }
    unresolved_images = [
        f'{image.path} {image.size_description}'
        for image in images
        if not _infer_reference_size(
            image, options, (image.declared_size, image.header.size) in size_conflicts
        )
    ]
    if unresolved_images:
        raise UserError(
            f'{format_truncated_list(unresolved_images)}, so the box coordinates are ambiguous; '
            'set size_mismatch '
            "(--size-mismatch) to 'scale' if they were drawn on a stretched copy, or to 'keep' "
            'if the declared size is wrong.'
        )

    # Sizes reveal no flip, 180-degree rotation or square rotation, so the other images decide.
    exif_modes = {image.exif for image in images} - {None}
    default_exif = options.exif or (exif_modes.pop() if len(exif_modes) == 1 else None)
    problems, assumed_upright_paths = [], []
    for image in images:
        has_rotation = image.header.orientation > 1
        exif = options.exif or image.exif or default_exif
        should_rotate = has_rotation and exif == 'ignored'
        _transform_image_boxes(image, should_rotate)
        if should_rotate:
            problems.append(DataIssue(image.path, 'was annotated unrotated; its boxes are rotated'))
        elif has_rotation and exif is None:
            assumed_upright_paths.append(image.path)
        if all(image.declared_size) and image.declared_size not in (
            image.header.size,
            image.stored_size,
        ):
            action = 'scaled to fit' if image.reference_size else 'kept as written'
            problems.append(
                DataIssue(image.path, f'{image.size_description}; its boxes are {action}')
            )
    if assumed_upright_paths:
        message = (
            f'has an EXIF rotation (as have {len(assumed_upright_paths):,} in all), and boxes '
            'are taken as drawn on the upright image; if they were not, set exif (--exif) to '
            "'ignored'"
        )
        problems.append(DataIssue(assumed_upright_paths[0], message))
    return problems


def _infer_reference_size(
    image: _AmbiguousImage, options: ReaderOptions, has_conflict: bool
) -> bool:
    """Set `image.reference_size` and `image.exif`. Return False for an ambiguous mismatch."""
    if image.reference_size:  # normalized coordinates are valid at any size
        return True
    declared_size, size, stored_size = image.declared_size, image.header.size, image.stored_size
    is_actual_size = declared_size in (size, stored_size)
    mismatch_mode = None if is_actual_size else options.size_mismatch
    if (
        not all(declared_size)
        or mismatch_mode == 'keep'
        or (has_conflict and mismatch_mode is None)
    ):
        matches_upright, matches_stored = (
            image.are_boxes_within(size),
            image.are_boxes_within(stored_size),
        )
        if is_actual_size and matches_upright:
            matches_stored = False
    else:
        matches_upright, matches_stored = (
            _has_same_aspect_ratio(declared_size, size),
            _has_same_aspect_ratio(declared_size, stored_size),
        )
        image.reference_size = None if is_actual_size else declared_size
        if not (matches_upright or matches_stored or mismatch_mode):
            # Only a stretched copy explains boxes that fit the declared size and not the image.
            is_transposed = _has_same_aspect_ratio(declared_size, size[::-1])
            return (
                image.are_boxes_within(declared_size)
                and not image.are_boxes_within(size)
                and not is_transposed
            )
    if matches_upright != matches_stored:
        image.exif = 'applied' if matches_upright else 'ignored'
    return True


def _has_same_aspect_ratio(first_size: Size, second_size: Size) -> bool:
    """Return whether one size is a scaled copy of the other, up to rounding."""
    smaller_size, larger_size = sorted((first_size, second_size), key=sum)
    return abs(larger_size[0] * sum(smaller_size) / sum(larger_size) - smaller_size[0]) <= 1


def _transform_image_boxes(image: _AmbiguousImage, should_rotate: bool) -> None:
    size = image.header.size
    reference_size = image.reference_size or (image.stored_size if should_rotate else size)
    if reference_size == size and not should_rotate:
        return
    normalized = image.boxes / np.tile(reference_size, 2)
    if should_rotate:
        transpose, *flips = ORIENTATIONS[image.header.orientation]
        if transpose:
            normalized = normalized[:, [1, 0, 3, 2]]
        for axis in np.flatnonzero(flips):
            normalized[:, [axis, axis + 2]] = 1 - normalized[:, [axis + 2, axis]]
    image.boxes[:] = (normalized * np.tile(size, 2)).round(6)
    image.areas *= size[0] * size[1] / (reference_size[0] * reference_size[1])
