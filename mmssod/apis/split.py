"""Writing the labeled and unlabeled parts of a dataset's folds as files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from mmssod.data.classes import find_images_with_classes, resolve_required_classes
from mmssod.data.formats import read_labeled
from mmssod.data.split_files import format_coco_json, format_image_list, get_common_directory
from mmssod.data.splits import LABELED, UNLABELED, Coco35k, Percent, PerClass, Published, Split
from mmssod.errors import UserError
from mmssod.utils.fileio import atomic_write
from mmssod.utils.validation import validate_integer, validate_positive


def _build_splits(
    percents: Sequence[float],
    per_class_counts: Sequence[int],
    coco_35k: str | None,
    published: str | None,
    folds: Sequence[int] | None,
) -> dict[str, tuple[Split, int]]:
    """Return each split with its fold, keyed by the name used in its file names."""
    if published and not percents:
        raise UserError('--published requires --percent: pass the percentage to read from it.')
    if folds and not (percents or per_class_counts):
        raise UserError('Only --percent and --per-class have folds: remove --folds.')
    if coco_35k:
        return {'35k': (Coco35k(coco_35k), 1)}
    splits: dict[str, Split] = {}
    for percent in percents:
        validate_positive('--percent', percent, 100)
        splits[f'{percent:g}{"-published" if published else ""}'] = (
            Published(published, percent) if published else Percent(percent)
        )
    for count in per_class_counts:
        splits[f'{count}-per-class'] = PerClass(validate_integer('--per-class', count, low=1))
    folds = [validate_integer('--folds', fold, low=0) for fold in folds or [1]]
    return {f'{fold}@{name}': (split, fold) for name, split in splits.items() for fold in folds}


def write_splits(
    path: str,
    output: Path,
    *,
    percent: Sequence[float] | None = None,
    per_class: Sequence[int] | None = None,
    coco_35k: str | None = None,
    holding: Sequence[str] | None = None,
    published: str | None = None,
    folds: Sequence[int] | None = None,
    output_format: str = 'coco',
    **reader_options: Any,
) -> tuple[str, int]:
    """Write a file for each part of each fold. The arguments are those of `mmssod split`.

    Returns:
        The directory that COCO file names are relative to, and the dataset's problem count.
    """
    splits = _build_splits(percent or (), per_class or (), coco_35k, published, folds)
    dataset = read_labeled(path, **reader_options)
    # All parts are computed before any is written, so that an error leaves no files.
    images, parts = dataset.images, {}
    for name, (split, fold) in splits.items():
        roles = split(images, fold, np.ones(len(images), bool))
        parts[name] = np.flatnonzero(roles == LABELED), True
        parts[f'{name}-unlabeled'] = np.flatnonzero(roles == UNLABELED), False
    if holding:
        required_classes = resolve_required_classes('--holding', holding)
        name = 'coco20cls' if list(holding) == ['coco20cls'] else 'holding'
        parts[f'{name}-unlabeled'] = (
            find_images_with_classes(images, required_classes, '--holding', path),
            False,
        )
    stem, suffix = Path(path).resolve().stem, 'json' if output_format == 'coco' else 'txt'
    files = {output / f'{stem}.{name}.{suffix}': part for name, part in parts.items()}
    for file in filter(Path.exists, files):
        raise UserError(f'{file} exists already: remove it, or choose another directory with -o.')

    output.mkdir(parents=True, exist_ok=True)
    root = get_common_directory(images)
    for file, (indices, is_labeled) in tqdm(files.items(), unit=' files', delay=2, disable=None):
        part = images.select(indices)
        text = (
            format_coco_json(part, root, is_labeled)
            if suffix == 'json'
            else format_image_list(part)
        )
        with atomic_write(file) as stream:
            stream.write(text.encode(errors='surrogateescape'))
        tqdm.write(f'{file}: {len(part):,} images')
    return root, len(dataset.problems)
