"""Recognizing the same image in several labeled sources, and merging their image sets."""

import os
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from itertools import chain

import numpy as np

from mmssod.data.classes import find_classes
from mmssod.data.files import compute_file_digest, read_head
from mmssod.data.image_set import ImageSet, PackedPaths, compute_offsets
from mmssod.data.problems import DataIssue
from mmssod.utils.containers import group_by_key

_UPLOAD_PREFIX = re.compile(r'^([0-9a-f]{8}-)+')  # Label Studio adds one on each upload

_Entry = tuple[int, int, str]  # list index, index in the list, resolved path


def merge_image_sets(
    image_sets: Sequence[ImageSet],
    source_names: Sequence[str],
    implicit_negatives: Sequence[Collection[str]] = (),
) -> tuple[ImageSet, list[DataIssue]]:
    """Concatenate image sets, matching classes by name.

    An image that is in several sets keeps only the boxes of the last one. See
    `compute_image_keys` for how images are matched.

    Args:
        image_sets: One or more labeled sets, in ascending order of precedence.
        source_names: The name of each set's source, for messages.
        implicit_negatives: Each set's paths without a label file. These never override labels.

    Returns:
        The merged set, with classes in order of first occurrence, and one problem for each
        image whose annotations were overridden. A single set is returned unchanged.
    """
    if len(image_sets) == 1:
        return image_sets[0], []
    negative_sets = [set(paths) for paths in implicit_negatives or [()] * len(image_sets)]
    overrides = _find_overridden_images(image_sets, negative_sets)
    problems = [
        DataIssue(
            path,
            f'is labeled in both {source_names[source]} and {source_names[overriding_source]}; '
            f'the annotations of {source_names[overriding_source]} are used',
        )
        for (source, index), overriding_source in overrides.items()
        if (path := image_sets[source].paths[index]) not in negative_sets[source]
    ]
    remaining_sets = [
        images.select([index for index in range(len(images)) if (source, index) not in overrides])
        for source, images in enumerate(image_sets)
    ]
    return _concatenate_image_sets(remaining_sets), problems


def _find_overridden_images(
    image_sets: Sequence[ImageSet], implicit_negatives: Sequence[Collection[str]]
) -> dict[tuple[int, int], int]:
    """Map (set index, image index) of each overridden image to the index of the overriding set."""
    keys = compute_image_keys([images.paths for images in image_sets])
    source_by_key: dict[str, int] = {}
    for source, images in enumerate(image_sets):
        for path, key in zip(images.paths, keys[source]):
            if key not in source_by_key or path not in implicit_negatives[source]:
                source_by_key[key] = source
    return {
        (source, index): source_by_key[key]
        for source, source_keys in enumerate(keys)
        for index, key in enumerate(source_keys)
        if source_by_key[key] != source
    }


def _concatenate_image_sets(image_sets: Sequence[ImageSet]) -> ImageSet:
    classes: list[str] = []
    labels = []
    for images in image_sets:
        indices = find_classes(images.classes, classes)
        for label in np.flatnonzero(indices < 0):
            indices[label] = len(classes)
            classes.append(images.classes[label])
        labels.append(indices[images.labels])

    def concatenate_field(name: str) -> np.ndarray:
        return np.concatenate([getattr(images, name) for images in image_sets])

    ids = concatenate_field('ids')
    return ImageSet(
        paths=PackedPaths(chain.from_iterable(images.paths for images in image_sets)),
        sizes=concatenate_field('sizes'),
        ids=ids if len(np.unique(ids)) == len(ids) else np.arange(len(ids)),
        offsets=compute_offsets(np.concatenate([np.diff(images.offsets) for images in image_sets])),
        classes=tuple(classes),
        boxes=concatenate_field('boxes'),
        labels=np.concatenate(labels),
        areas=concatenate_field('areas'),
        crowd=concatenate_field('crowd'),
        difficult=concatenate_field('difficult'),
    )


def compute_image_keys(path_lists: Sequence[Iterable[str]]) -> list[list[str]]:
    """Return a key for each path. Paths in different lists are the same image if keys are equal.

    Images match if they resolve to the same file or to files with equal content. Content that one
    list has in several files, such as a blank frame or a placeholder, does not identify an image,
    so the base names must then match too.

    Args:
        path_lists: The image paths of each source.
    """
    keys = [list(map(os.path.realpath, paths)) for paths in path_lists]
    groups = [
        [
            (source, index, path)
            for source, paths in enumerate(keys)
            for index, path in enumerate(paths)
            if os.path.isfile(path) and os.access(path, os.R_OK)
        ]
    ]
    for get_key in (os.path.getsize, _hash_head, compute_file_digest):  # in ascending order of cost
        groups = [subgroup for group in groups for subgroup in _split_group(group, get_key)]
    for group in groups:
        files = {(source, path) for source, _, path in group}
        is_repeated = len(files) > len({source for source, _ in files})
        for subgroup in _split_group(group, _get_original_name) if is_repeated else [group]:
            for source, index, _ in subgroup:
                keys[source][index] = subgroup[0][2]
    return keys


def _split_group(group: list[_Entry], get_key: Callable[[str], Hashable]) -> list[list[_Entry]]:
    """Split `group` by key, and keep the subgroups with several files from several lists."""
    subgroups = group_by_key((get_key(entry[2]), entry) for entry in group)
    return [
        entries
        for entries in subgroups.values()
        if entries[0][0] != entries[-1][0] and len({path for _, _, path in entries}) > 1
    ]


def _hash_head(path: str) -> int:
    return hash(read_head(path))


def _get_original_name(path: str) -> str:
    return _UPLOAD_PREFIX.sub('', os.path.basename(path))
