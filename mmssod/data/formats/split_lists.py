"""Applying train.txt, val.txt and test.txt to annotations that define no split themselves."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePath

from mmssod.data.files import read_head
from mmssod.data.formats.annotations import AnnotationSubset
from mmssod.data.formats.directory_cache import (
    SourceTree,
    get_image_stem,
    iter_path_suffixes,
    normalize_name,
)
from mmssod.data.formats.list_files import read_list_entries
from mmssod.data.formats.subsets import infer_split
from mmssod.data.formats.yolo_rows import is_label_file
from mmssod.data.problems import DataIssue, format_truncated_list
from mmssod.utils.containers import group_by_key

# An image in several lists takes the last of these splits, so it is never trained on and scored.
_SPLIT_PRECEDENCE = ('train', 'test', 'val')


def apply_split_lists(
    subsets: Sequence[AnnotationSubset], tree: SourceTree, excluded_directories: Collection[str]
) -> tuple[list[AnnotationSubset], list[DataIssue]]:
    """Split `subsets` by the lists in `tree` that no subset already uses.

    A list applies to the subsets under the nearest directory, at or above its own, that has any.
    The lists in `excluded_directories` are ignored.
    """
    assigned_files = {path for subset in subsets for path in subset.files}
    ancestors = {
        str(item) for subset in subsets for item in PurePath(subset.directory, '_').parents
    }
    lists_by_scope = defaultdict(list)
    for scope, paths in tree.iter_files('.txt'):
        if not subsets or scope in excluded_directories:
            continue
        while scope not in ancestors:
            scope = os.path.dirname(scope)
        for path in paths:
            if path not in assigned_files and _is_split_list(path, tree):
                lists_by_scope[scope].append(path)

    result, problems = list(subsets), []
    for scope in sorted(lists_by_scope, key=len, reverse=True):
        splittable_subsets, remaining_subsets = list[AnnotationSubset](), list[AnnotationSubset]()
        for subset in result:
            is_splittable = subset.kind == 'directory' or (
                subset.kind == 'file' and not subset.split
            )
            in_scope = PurePath(subset.directory).is_relative_to(scope)
            (splittable_subsets if is_splittable and in_scope else remaining_subsets).append(subset)
        if splittable_subsets:
            split_subsets, list_problems = _split_subsets(splittable_subsets, lists_by_scope[scope])
            result = remaining_subsets + split_subsets
            problems += list_problems
    return result, problems


def _is_split_list(path: str, tree: SourceTree) -> bool:
    return (
        bool(infer_split(os.path.basename(path)))
        and not tree.has_image_for(path)
        and not is_label_file(path)
        and bool(read_head(path).strip())
    )


def _get_lookup_keys(path: str) -> list[str]:
    return list(iter_path_suffixes(normalize_name(get_image_stem(path))))


def _split_subsets(
    subsets: list[AnnotationSubset], list_paths: list[str]
) -> tuple[list[AnnotationSubset], list[DataIssue]]:
    parsed = [subset.read() for subset in subsets]
    paths = (path for annotations in parsed for path in annotations.paths)
    images_by_key = group_by_key((key, path) for path in paths for key in _get_lookup_keys(path))

    paths_by_split: dict[str, set[str]] = {split: set() for split in _SPLIT_PRECEDENCE}
    problems = []
    for list_path in list_paths:
        # Each entry selects the images with which it shares its longest path suffix.
        keys = {
            entry: next((key for key in _get_lookup_keys(entry) if key in images_by_key), '')
            for entry in read_list_entries(list_path)
        }
        split = infer_split(os.path.basename(list_path))
        paths_by_split[split].update(
            path for key in set(keys.values()) - {''} for path in images_by_key[key]
        )
        if unmatched_entries := [entry for entry, key in keys.items() if not key]:
            message = (
                'entries not used, because they match no annotated image: '
                f'{format_truncated_list(unmatched_entries)}'
            )
            problems.append(DataIssue(list_path, message))
    split_by_image = {
        path: split
        for split in _SPLIT_PRECEDENCE
        if split == 'train'
        or paths_by_split[split] != paths_by_split['train']  # a copy of train.txt is no split
        for path in paths_by_split[split]
    }

    split_subsets = []
    for subset, annotations in zip(subsets, parsed):
        default_split: str | None = subset.split or 'train'
        if default_split == 'train' and not paths_by_split['train'].isdisjoint(annotations.paths):
            default_split = None  # unlisted images are reported as unused
        splits = [split_by_image.get(path, default_split) for path in annotations.paths]
        for split in _SPLIT_PRECEDENCE:
            if split in splits:
                split_annotations = annotations.select_images(
                    [image_split == split for image_split in splits]
                )
                annotations = replace(annotations, problems=[])
                split_subsets.append(
                    replace(
                        subset,
                        name=subset.name if len(set(splits)) == 1 else f'{subset.name} ({split})',
                        split=split,
                        read=partial(replace, split_annotations),  # already parsed
                        kind='declared',
                        files=[*subset.files, *list_paths],
                    )
                )
    return split_subsets, problems
