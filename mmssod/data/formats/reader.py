"""Reading a labeled source: format detection, split assignment, merging and unused files."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from mmssod.data.files import PathLike, read_head
from mmssod.data.formats import coco, cvat, label_studio, labelme, voc, yolo
from mmssod.data.formats.annotations import (
    Annotations,
    AnnotationSubset,
    ParseResult,
    ReaderOptions,
)
from mmssod.data.formats.batches import merge_subsets, parse_subsets
from mmssod.data.formats.directory_cache import SourceTree
from mmssod.data.formats.image_finder import resolve_existing_path, resolve_image_directory
from mmssod.data.formats.predictions import (
    PredictionFiles,
    find_predictions,
    report_uncorrected_files,
)
from mmssod.data.formats.split_lists import apply_split_lists
from mmssod.data.formats.subsets import assign_splits, infer_split
from mmssod.data.formats.xml_files import read_root_tag
from mmssod.data.formats.yolo_rows import is_label_file
from mmssod.data.images import IMAGE_SUFFIXES, is_image_name
from mmssod.data.problems import DataIssue, format_count, format_truncated_list
from mmssod.errors import UserError
from mmssod.utils.validation import validate_choice

_READERS = {
    'coco': coco,
    'voc': voc,
    'yolo': yolo,
    'cvat': cvat,
    'labelme': labelme,
    'label-studio': label_studio,
}
_FORMAT_NAMES = 'COCO JSON, VOC XML, YOLO, CVAT XML, labelme JSON or Label Studio JSON'
_CHOICES = {'format': _READERS, 'size_mismatch': ('scale', 'keep'), 'exif': ('applied', 'ignored')}
OPTIONS = tuple(_CHOICES)
_TEXT_SUFFIXES = ('.txt', '.xml', '.json', '.jsonl', '.ndjson', '.csv', '.tsv')
_IMAGE_REFERENCE = re.compile(
    rb'\w(%s)\b|<bndbox>|"bbox"' % '|'.join(map(re.escape, IMAGE_SUFFIXES)).encode(), re.IGNORECASE
)


def read_labeled(path: PathLike, images: PathLike | None = None, **options: Any) -> ParseResult:
    """Read the training split of a source. The arguments are those of `read_annotation_dataset`."""
    return read_annotation_dataset(path, images, splits=('train',), **options)['train']


def read_annotation_dataset(
    path: PathLike,
    images: PathLike | None = None,
    *,
    format: str | None = None,
    size_mismatch: str | None = None,
    exif: str | None = None,
    splits: tuple[str, ...] = ('train', 'val'),
) -> dict[str, ParseResult]:
    """Read the 'train' split of a source and, if it has one, its 'val' split.

    A directory may hold any number of batches in any formats, which are merged. Its images, label
    files and lists that neither split uses are reported among the problems of 'train'.

    Args:
        path: A directory, an annotation file, or a list of images.
        images: The image directory, if it cannot be inferred.
        format: 'coco', 'voc', 'yolo', 'cvat', 'labelme' or 'label-studio', to read no other.
        size_mismatch: For an image of another size than declared, 'scale' its boxes or 'keep' them.
        exif: Whether the annotation tool 'applied' or 'ignored' the images' EXIF rotation.
        splits: Which of the two splits to read; or ('test',) for a test split, if there is one.
    """
    for option, value in dict(format=format, size_mismatch=size_mismatch, exif=exif).items():
        if value is not None:
            validate_choice(option, value, _CHOICES[option])
    path = resolve_existing_path(path)
    tree = SourceTree(path) if os.path.isdir(path) else None
    root = tree.root if tree else os.path.dirname(path)
    options = ReaderOptions(
        resolve_image_directory(images), size_mismatch, exif, root if tree else None
    )
    if tree:
        available_subsets = _find_subsets(tree, format, options)
        predictions = find_predictions(tree, available_subsets)
        available_subsets = [
            subset
            for subset in available_subsets
            if predictions.skipped_paths.isdisjoint([subset.directory, *subset.files])
        ]
        available_subsets, problems = apply_split_lists(
            available_subsets, tree, predictions.directories
        )
        problems += predictions.problems
    else:
        available_subsets = _get_file_subsets(path, format or _detect_file_format(path), options)
        predictions, problems = PredictionFiles(), report_uncorrected_files([path])
    groups, unused_subsets = assign_splits(available_subsets, root)
    if splits == ('test',):
        test_subsets = [
            (subset, subset.read()) for subset in unused_subsets if subset.split == 'test'
        ]
        return {'test': merge_subsets(test_subsets, root, options)} if test_subsets else {}

    parsed = parse_subsets(groups, splits, root, predictions)
    results = {split: merge_subsets(group, root, options) for split, group in parsed.items()}
    if 'val' in results and not len(results['val'].images):
        del results['val']
    if 'train' not in splits:
        return results
    if 'train' not in results or not len(results['train'].images):
        failure_reasons = problems + (results['train'].problems if 'train' in results else [])
        details = f' ({format_truncated_list(failure_reasons)})' if failure_reasons else ''
        raise UserError(f'{path} has no annotated images for training{details}; export it again.')

    if unused_subsets:
        names = format_truncated_list([subset.name for subset in unused_subsets], 10)
        problems.append(
            DataIssue(path, f'not used (neither training nor validation part): {names}')
        )
    # Without parsing the validation split, its files cannot be distinguished from unused ones.
    if tree and ('val' in splits or not groups['val']):
        has_test_subset = any(subset.split == 'test' for subset in unused_subsets)
        test_directories = {
            directory
            for directory in tree.directories
            if has_test_subset and infer_split(tree.get_relative_path(directory)) == 'test'
        }
        used_annotations = [annotations for group in parsed.values() for _, annotations in group]
        known_files = {file for subset in available_subsets for file in subset.files}
        known_files |= predictions.unmodified_files | predictions.skipped_paths
        skipped_directories = test_directories | predictions.skipped_paths
        problems += _report_unused_files(
            tree, used_annotations, known_files, skipped_directories, options
        )
    results['train'].problems.extend(problems)
    return results


def _get_file_subsets(path: str, format: str, options: ReaderOptions) -> list[AnnotationSubset]:
    reader = _READERS[format]
    if format in ('cvat', 'yolo'):  # Their files can declare several subsets.
        return reader.get_file_subsets(path, options)
    return [
        AnnotationSubset(path, '', os.path.dirname(path), partial(reader.read_file, path, options))
    ]


def _detect_file_format(path: str) -> str:
    suffix = os.path.splitext(path)[1].lower()
    if suffix == '.json':
        if labelme.is_labelme_file(path):
            return 'labelme'
        return 'label-studio' if label_studio.is_label_studio_file(path) else 'coco'
    if suffix == '.xml':
        return 'cvat' if read_root_tag(path) == 'annotations' else 'voc'
    if suffix == '.txt':
        return 'voc' if voc.is_voc_list(path) else 'yolo'
    if suffix in ('.yaml', '.yml', '.data'):
        return 'yolo'
    raise UserError(f'{path} is not {_FORMAT_NAMES}; export the labels in one of these formats.')


def _find_subsets(
    tree: SourceTree, format: str | None, options: ReaderOptions
) -> list[AnnotationSubset]:
    subsets = [
        replace(subset, format=name)
        for name in ([format] if format else _READERS)
        for subset in _READERS[name].find_subsets(tree, options)
    ]
    if not subsets:
        non_image_names = [
            name for names in tree.directories.values() for name in names if not is_image_name(name)
        ]
        details = (
            f' (its other files are {format_truncated_list(non_image_names)})'
            if non_image_names
            else ''
        )
        raise UserError(
            f'There are no {format or _FORMAT_NAMES} annotations in {tree.root}{details}; export '
            'the labels in such a format, and give the exported directory.'
        )
    return subsets


def _report_unused_files(
    tree: SourceTree,
    used_annotations: Sequence[Annotations],
    known_files: Collection[str],
    skipped_directories: Collection[str],
    options: ReaderOptions,
) -> list[DataIssue]:
    """Return one problem for each directory that has unused images or label files.

    Args:
        tree: The source. Directories outside it are checked for images if they supply any.
        used: The annotations of the training and validation splits.
        known_files: Files that define a subset, used or reported.
        skipped_directories: Directories that are already reported as a whole.
        options: The reader options.
    """
    used_images = {path for annotations in used_annotations for path in annotations.paths}
    used_files = {path for annotations in used_annotations for path in annotations.sources}.union(
        known_files
    )
    directories = dict(tree.directories)
    for directory in sorted({path.rpartition(os.sep)[0] for path in used_images} - {*directories}):
        directories[directory] = options.directory_cache.get_listing(directory).image_names

    problems = []
    get_link_targets = cache(lambda: set(map(os.path.realpath, used_images)))
    for directory, names in directories.items():
        if directory in skipped_directories:
            continue
        prefix = os.path.join(directory, '')
        unused_names = [name for name in names if prefix + name not in used_images]
        images = [
            name
            for name in filter(is_image_name, unused_names)
            if os.path.realpath(prefix + name) not in get_link_targets()
        ]
        labels = [
            name
            for name in unused_names
            if prefix + name not in used_files and _is_annotation_file(prefix + name, tree)
        ]
        for files, file_kind, reason in (
            (images, 'image', 'no annotations for training or validation'),
            (
                labels,
                'label file',
                'unsupported format, or outside the training and validation parts',
            ),
        ):
            if files:
                message = f'{format_count(len(files), file_kind)} not used ({reason}): '
                problems.append(DataIssue(directory, message + format_truncated_list(files)))
    return problems


def _is_annotation_file(path: str, tree: SourceTree) -> bool:
    """Return whether a file, in any format, has an image's stem, names images or holds boxes."""
    if not path.lower().endswith(_TEXT_SUFFIXES):
        return False
    if tree.has_image_for(path) or not os.access(path, os.R_OK):
        return True
    return bool(_IMAGE_REFERENCE.search(read_head(path))) or is_label_file(path)
