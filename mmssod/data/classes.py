"""Matching class lists by name rather than by index."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mmssod.data.image_set import ImageSet, compute_offsets
from mmssod.errors import UserError
from mmssod.utils.validation import format_suggestion

# The COCO names of the twenty VOC classes.
COCO20CLS = (
    'airplane', 'bicycle', 'bird', 'boat', 'bottle', 'bus', 'car', 'cat', 'chair', 'cow',
    'dining table', 'dog', 'horse', 'motorcycle', 'person', 'potted plant', 'sheep', 'couch',
    'train', 'tv',
)  # fmt: skip


def validate_class_names(config_key: str, names: Any) -> tuple[str, ...]:
    """Validate a config's class names. A single string, as in `('cat')`, is one class."""
    if not isinstance(names, list | tuple):
        names = [names]
    if not names or not all(isinstance(name, str | int) for name in names):
        raise UserError(
            f"{config_key} must be a list of class names such as ('cat', 'dog'), not {names!r}."
        )
    names = tuple(str(name) for name in names)
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise UserError(f"{config_key} lists '{name}' more than once: remove the duplicate.")
    return names


def resolve_required_classes(config_key: str, names: Any) -> tuple[str, ...]:
    """As `validate_class_names`, but expand 'coco20cls' to `COCO20CLS`."""
    names = validate_class_names(config_key, names)
    return COCO20CLS if names == ('coco20cls',) else names


def is_background_name(name: str) -> bool:
    """Return whether `name` is a placeholder that tools add to class lists, as `_background_`."""
    name = name.strip().casefold()
    return name.strip('_') == 'background' or name == '__ignore__'


def find_classes(names: Sequence[str], target: Sequence[str]) -> np.ndarray:
    """Return the index of each name in `target`, or -1.

    Matching is case-insensitive, except for classes that differ only by case in either list.
    """
    index_by_name = {name: index for index, name in enumerate(target)}
    by_normalized_name = {_normalize_class_name(name): index for index, name in enumerate(target)}
    for class_list in names, target:
        for key, count in Counter(map(_normalize_class_name, set(class_list))).items():
            if count > 1:
                by_normalized_name.pop(key, None)
    return np.array(
        [
            index_by_name.get(name, by_normalized_name.get(_normalize_class_name(name), -1))
            for name in names
        ],
        np.int64,
    )


def match_classes(
    names: Sequence[str],
    target: Sequence[str],
    source: str = 'the checkpoint',
    target_source: str = 'the data',
) -> np.ndarray:
    """Return the index of each name in `target`; raise `UserError` if one has no match."""
    indices = find_classes(names, target)
    for name, index in zip(names, indices):
        if index < 0:
            raise UserError(
                f"The class '{name}' of {source} ({', '.join(names)}) is not a class of "
                f'{target_source} ({", ".join(target)}). {format_suggestion(name, target)}'
            )
    return indices


def find_unmatched_classes(images: ImageSet, classes: Sequence[str]) -> list[str]:
    """Return the names that have boxes in `images` and match none of `classes`."""
    indices = find_classes(images.classes, classes)
    return [images.classes[label] for label in np.unique(images.labels) if indices[label] < 0]


def remap_classes(images: ImageSet, classes: tuple[str, ...]) -> ImageSet:
    """Relabel `images` by index in `classes`, dropping the boxes of other classes."""
    labels = find_classes(images.classes, classes)[images.labels]
    keep_mask = labels >= 0
    return replace(
        images,
        offsets=compute_offsets(keep_mask)[images.offsets],
        classes=classes,
        boxes=images.boxes[keep_mask],
        labels=labels[keep_mask],
        areas=images.areas[keep_mask],
        crowd=images.crowd[keep_mask],
        difficult=images.difficult[keep_mask],
    )


def find_images_with_classes(
    images: ImageSet, names: Sequence[str], config_key: str, file: str
) -> np.ndarray:
    """Return the indices of the images with a box of one of `names`, which must all exist."""
    is_selected = np.isin(images.labels, match_classes(names, images.classes, config_key, file))
    return np.unique(images.box_images[is_selected])


def _normalize_class_name(name: str) -> str:
    return unicodedata.normalize('NFC', name.strip().casefold())
