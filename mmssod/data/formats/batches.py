"""Reconciling and merging the batches of one source."""

import os
from collections.abc import Sequence
from dataclasses import replace

from mmssod.data.classes import remap_classes
from mmssod.data.formats.annotations import (
    Annotations,
    AnnotationSubset,
    ParseResult,
    ReaderOptions,
)
from mmssod.data.formats.predictions import PredictionFiles
from mmssod.data.formats.subsets import get_annotation_batch_path
from mmssod.data.formats.validation import report_implicit_negatives, validate_annotations
from mmssod.data.merging import compute_image_keys, merge_image_sets
from mmssod.data.problems import DataIssue, format_count, format_truncated_list
from mmssod.errors import UserError
from mmssod.utils.containers import group_by_key

ParsedSubset = tuple[AnnotationSubset, Annotations]
_FORMATS_WITHOUT_CLASS_ORDER = {'voc', 'labelme', 'label-studio'}


def parse_subsets(
    groups: dict[str, list[AnnotationSubset]],
    splits: Sequence[str],
    root: str,
    predictions: PredictionFiles,
) -> dict[str, list[ParsedSubset]]:
    """Parse the subsets of `splits`, and resolve the images that several subsets contain.

    Args:
        groups: The 'train' and 'val' subsets, in ascending order of precedence.
        splits: The splits to return.
        root: The source directory.
        predictions: The predictions under `root`. Their corrections take precedence.
    """
    val_batches = {get_annotation_batch_path(subset.directory, root) for subset in groups['val']}

    def may_relabel_val(subset: AnnotationSubset) -> bool:
        return (
            bool(val_batches)
            and get_annotation_batch_path(subset.directory, root) not in val_batches
        )

    train_subsets = sorted(
        groups['train'], key=lambda subset: subset.directory in predictions.directories
    )
    if 'train' not in splits:
        train_subsets = list(filter(may_relabel_val, train_subsets))
    val_subsets = groups['val'] if 'val' in splits else []
    parsed = [(subset, subset.read()) for subset in (*train_subsets, *val_subsets)]
    parsed = _drop_unconfirmed_images(parsed, predictions)
    train, val = parsed[: len(train_subsets)], parsed[len(train_subsets) :]

    # A validation image that another batch relabels stays a validation image.
    if val and any(map(may_relabel_val, train_subsets)):
        keys = compute_image_keys([subset_annotations.paths for _, subset_annotations in parsed])
        val_keys = set[str]().union(*keys[len(train) :])
        for index, (subset, annotations) in enumerate(train):
            is_val = [key in val_keys for key in keys[index]]
            if may_relabel_val(subset) and any(is_val):
                val.append((subset, replace(annotations.select_images(is_val), problems=[])))
                train[index] = (
                    subset,
                    annotations.select_images([not is_val_image for is_val_image in is_val]),
                )
    return {
        split: group
        for split, group in dict(train=train, val=val).items()
        if group and split in splits
    }


def _drop_unconfirmed_images(
    parsed: list[ParsedSubset], predictions: PredictionFiles
) -> list[ParsedSubset]:
    """Remove the images whose annotations are only implied, if another subset contradicts them.

    Unmodified predictions never override other labels. A YOLO image without a label file is no
    negative if another subset labels it, or if another format labels images in its directory. A
    COCO file without any box is a list of images.
    """
    unmodified_files = predictions.unmodified_files
    if len(parsed) > 1 and any(len(subset_annotations.labels) for _, subset_annotations in parsed):  # type: ignore[arg-type]
        parsed = [(subset, _drop_image_list(subset, annotations)) for subset, annotations in parsed]
    if not unmodified_files and (
        len(parsed) < 2 or all(all(subset_annotations.sources) for _, subset_annotations in parsed)
    ):
        return parsed

    confirmed_keys, predicted_keys, shared_directories = set[str](), set[str](), set[str]()
    keys = compute_image_keys([subset_annotations.paths for _, subset_annotations in parsed])
    for (subset, annotations), subset_keys in zip(parsed, keys):
        for path, source, key in zip(annotations.paths, annotations.sources, subset_keys):
            if source:
                image_keys = predicted_keys if source in unmodified_files else confirmed_keys
                image_keys.add(key)
                if subset.format not in ('yolo', ''):
                    shared_directories.add(os.path.dirname(path))

    def is_retained(path: str, source: str, key: str) -> bool:
        if source:
            return source not in unmodified_files or key not in confirmed_keys
        is_labeled = key in confirmed_keys or key in predicted_keys
        return not is_labeled and os.path.dirname(path) not in shared_directories

    result = []
    for (subset, annotations), subset_keys in zip(parsed, keys):
        mask = list(map(is_retained, annotations.paths, annotations.sources, subset_keys))
        annotations = annotations.select_images(mask)
        if files := [file for file in annotations.sources if file in unmodified_files]:
            message = f'{format_count(len(files), "unmodified prediction")} used as labels: '
            message += format_truncated_list([os.path.basename(file) for file in files])
            annotations.problems = [*annotations.problems, DataIssue(subset.directory, message)]
        result.append((subset, annotations))
    return result


def _drop_image_list(subset: AnnotationSubset, annotations: Annotations) -> Annotations:
    if subset.format != 'coco' or subset.split or len(annotations.labels):  # type: ignore[arg-type]
        return annotations
    problem = DataIssue(subset.files[0], 'not used (it lists images, but has no annotations)')
    empty_annotations = annotations.select_images([False] * len(annotations.paths))
    return replace(empty_annotations, classes=[], problems=[problem])


def merge_subsets(parsed: Sequence[ParsedSubset], root: str, options: ReaderOptions) -> ParseResult:
    """Validate the subsets of one split against their images, and merge them."""
    results = [validate_annotations(annotations, options) for _, annotations in parsed]
    if len(results) == 1:
        return results[0]
    _check_precedence_is_defined(parsed, root)
    merged = merge_results([subset.name for subset, _ in parsed], results)
    if all(subset.format in _FORMATS_WITHOUT_CLASS_ORDER for subset, _ in parsed):
        classes = tuple(sorted(merged.images.classes))
        return replace(merged, images=remap_classes(merged.images, classes))
    return merged


def merge_results(names: Sequence[str], results: Sequence[ParseResult]) -> ParseResult:
    """Merge `results`, given in ascending order of precedence, as `merge_image_sets` does."""
    if len(results) == 1:
        return results[0]
    images, problems = merge_image_sets(
        [parse_result.images for parse_result in results],
        names,
        [parse_result.implicit_negatives for parse_result in results],
    )
    unverified_paths = {
        parse_result.images.paths[index]
        for parse_result in results
        for index in parse_result.unverified
    }
    labeled_paths = {
        path
        for parse_result in results
        for path in set(parse_result.images.paths) - set(parse_result.implicit_negatives)
    }
    negatives = [path for path in images.paths if path not in labeled_paths]
    problems = [problem for result in results for problem in result.problems] + problems
    return ParseResult(
        images,
        sum(result.dropped for result in results),
        report_implicit_negatives(problems, negatives),
        [index for index, path in enumerate(images.paths) if path in unverified_paths],
        negatives,
    )


def _check_precedence_is_defined(parsed: Sequence[ParsedSubset], root: str) -> None:
    """Reject two versions of the same annotations in one batch, since either may be current."""
    batches = [get_annotation_batch_path(subset.directory, root) for subset, _ in parsed]
    indices_by_image = group_by_key(
        ((batches[index], path), index)
        for index, (_, annotations) in enumerate(parsed)
        for path in annotations.paths
    )
    for index, (subset, annotations) in enumerate(parsed):
        subset_indices_per_image = [
            set(indices_by_image[batches[index], path]) for path in annotations.paths
        ]
        if subset_indices_per_image and (
            superset_indices := set.intersection(*subset_indices_per_image) - {index}
        ):
            superset_subset = parsed[min(superset_indices)][0]
            if superset_subset.format != subset.format:
                raise UserError(
                    f'{root} annotates the same images as {subset.format} and as '
                    f'{superset_subset.format}; choose with format (--format).'
                )
            raise UserError(
                f'{root} holds several sets of annotations for the same images ({subset.name}, '
                f'{superset_subset.name}); give the path of one, or both as sources, '
                'the newer one last.'
            )
