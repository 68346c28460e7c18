"""Combining the training and validation parts of several labeled sources."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mmssod.data.formats import ParseResult
from mmssod.data.formats.batches import merge_results
from mmssod.data.formats.validation import report_implicit_negatives
from mmssod.data.image_set import ImageSet
from mmssod.data.merging import compute_image_keys


def merge_sources(
    sources: Sequence[Mapping[str, ParseResult]], names: Sequence[str]
) -> tuple[dict[str, ParseResult], np.ndarray]:
    """Merge sources part by part.

    An image in several sources gets the annotations of the last one that has a label file for
    it. It is a validation image if any source's 'val' part has it, and otherwise stays a training
    image if an earlier source with a 'val' part has it.

    Args:
        sources: Each source's 'train' and 'val' parts, as far as it has them.
        names: Each source's name, for messages.

    Returns:
        The merged parts, and a mask of the 'train' images that no source with a 'val' part has,
        which are those that a hold-out may select.
    """
    parts: dict[str, list[tuple[str, ParseResult]]] = {'train': [], 'val': []}
    assigned_sets: list[ImageSet] = []
    unassigned_paths: set[str] = set()
    for index, (name, source) in enumerate(zip(names, sources)):
        if 'train' in source:
            train = source['train']
            other_sources = [*sources[:index], *sources[index + 1 :]]
            val_sets = [other['val'].images for other in other_sources if 'val' in other]
            if (is_val := _compute_overlap_mask(train.images, val_sets)).any():
                val = replace(train, dropped=0, problems=[])
                parts['val'].append((name, _select_images(val, is_val)))
                train = _select_images(train, ~is_val)
            parts['train'].append((name, train))
            if 'val' in source:
                assigned_sets.append(train.images)
            else:
                is_assigned = _compute_overlap_mask(train.images, assigned_sets)
                unassigned_paths.update(
                    path
                    for path, is_skipped in zip(train.images.paths, is_assigned)
                    if not is_skipped
                )
        if 'val' in source:
            parts['val'].append((name, source['val']))
    merged = {part: merge_results(*zip(*entries)) for part, entries in parts.items() if entries}
    paths = merged['train'].images.paths if 'train' in merged else ()
    return merged, np.array([path in unassigned_paths for path in paths], bool)


def _compute_overlap_mask(images: ImageSet, other_sets: Sequence[ImageSet]) -> np.ndarray:
    """Return a mask of the `images` that are also in one of `other_sets`."""
    if not other_sets:
        return np.zeros(len(images), bool)
    keys, *other_keys = compute_image_keys([item.paths for item in (images, *other_sets)])
    shared_keys = set[str]().union(*other_keys)
    return np.array([key in shared_keys for key in keys], bool)


def _select_images(result: ParseResult, mask: np.ndarray) -> ParseResult:
    images = result.images.select(np.flatnonzero(mask))
    paths = set(images.paths)
    negatives = [path for path in result.implicit_negatives if path in paths]
    problems = report_implicit_negatives(result.problems, negatives)
    return ParseResult(images, result.dropped, problems, range(len(images)), negatives)
