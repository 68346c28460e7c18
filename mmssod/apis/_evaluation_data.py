"""The images of a test: a dataset that the user names, or the validation images of a config."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mmengine.config import Config

from mmssod.apis._run_setup import load_run_data
from mmssod.data.classes import find_unmatched_classes, remap_classes
from mmssod.data.config import DataConfig
from mmssod.data.files import PathLike
from mmssod.data.formats import ParseResult, read_annotation_dataset
from mmssod.data.load import LoadedData
from mmssod.data.problems import format_truncated_list
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.checkpoint.split_record import RunSplit
from mmssod.errors import UserError
from mmssod.evaluation import CocoAP, Evaluator
from mmssod.utils.validation import validate_choice

SPLITS = ('test', 'val', 'train')  # in order of preference
MAX_LISTED_CLASSES = 10


def count_max_boxes(image_indices: np.ndarray, labels: np.ndarray) -> int:
    """Return the most boxes of one class in one image, given both columns of the boxes."""
    keys = image_indices.astype(np.int64) * (labels.max(initial=0) + 1) + labels
    return int(np.unique_counts(keys).counts.max(initial=0))


@dataclass
class EvaluationData:
    """The images, in `data.val`, with entries for `metrics.json` and warnings about them."""

    data: LoadedData
    metrics: dict[str, Any]
    warnings: list[str] = field(default_factory=list)

    def check_leakage(self, checkpoint: Checkpoint, root: str | None) -> None:
        """Record which of the images trained `checkpoint`, or chose its score thresholds."""
        split = RunSplit(self.data, dict(root=root), checkpoint)
        self.metrics |= split.metrics
        self.warnings += split.warnings
        if checkpoint.is_native:
            self.metrics['thresholds_chosen_on_images'] = split.previous_val_count

    def check_detection_limit(self, evaluators: Sequence[Evaluator]) -> None:
        """Record a warning if an evaluator's `max_detections` limits the recall."""
        images = self.data.val
        box_count = count_max_boxes(images.box_images, images.labels)
        for evaluator in evaluators:
            if isinstance(evaluator, CocoAP) and box_count > evaluator.max_detections:
                self.warnings.append(
                    f'An image has {box_count:,} boxes of one class, but only max_detections='
                    f'{evaluator.max_detections} are scored, so AP is too low. To raise it, pass '
                    f'--cfg-options val_evaluator.max_detections={3 * box_count} to mmssod test.'
                )


def _read_split(
    dataset: PathLike, split: str | None, reader_options: Mapping[str, Any]
) -> tuple[str, ParseResult]:
    """Return the name and content of `split`, or of the first of `SPLITS` that has boxes."""
    for name in [validate_choice('split', split, SPLITS)] if split else SPLITS:
        result = read_annotation_dataset(dataset, splits=(name,), **reader_options).get(name)
        if result is not None and (split or name == 'train' or len(result.images.labels)):
            return (name if split or name != 'train' else 'all'), result
    raise UserError(f"{dataset} has no separate '{split}' part: omit --split to use all of it.")


def _load_dataset(
    dataset: PathLike, classes: Sequence[str], split: str | None, reader_options: Mapping[str, Any]
) -> EvaluationData:
    split, result = _read_split(dataset, split, reader_options)
    images = remap_classes(result.images, tuple(classes))
    unmatched_classes = find_unmatched_classes(result.images, classes)
    expected, actual = (
        format_truncated_list(names, MAX_LISTED_CLASSES) for names in (classes, unmatched_classes)
    )
    if not len(images.labels):
        raise UserError(
            f"{dataset} has no box of the model's classes ({expected}); its boxes are of "
            f'{actual or "no class"}. Rename its classes, or give another dataset.'
        )
    metrics: dict[str, Any] = dict(
        dataset=os.path.abspath(os.path.expanduser(dataset)), split=split
    )
    warnings = [format_truncated_list(result.problems)] if result.problems else []
    if unmatched_classes:
        metrics['ignored_classes'] = unmatched_classes
        warnings.append(
            f'The boxes of {actual} in {dataset} are not scored, as the classes of the model are '
            f'{expected}. If a name differs only in spelling, correct it in the dataset.'
        )
    return EvaluationData(LoadedData(images.classes, val=images), metrics, warnings)


def load_evaluation_data(
    dataset: PathLike | None,
    classes: Sequence[str] | None,
    cfg: Config | None,
    checkpoint: Checkpoint | None,
    split: str | None,
    reader_options: Mapping[str, Any],
) -> EvaluationData:
    """Load the images to evaluate on.

    Args:
        dataset: An annotation dataset, or None for the validation images of `cfg`.
        classes: The model's classes, which the labels of `dataset` are matched to by name.
        cfg: The run's config, if there is one.
        checkpoint: Supplies the recorded hold-out for `cfg`.
        split: One of `SPLITS`, or None for the first that `dataset` has.
        reader_options: Keyword arguments of `read_annotation_dataset`.
    """
    if dataset is not None:
        if not classes:
            raise UserError(
                f'The checkpoint does not name its classes, so those of {dataset} cannot be '
                'matched to them: set data.classes in the config.'
            )
        return _load_dataset(dataset, classes, split, reader_options)
    if cfg is None:
        raise UserError('An export has no validation images: give the dataset to evaluate on.')
    for name in (name for name, value in {'split': split, **reader_options}.items() if value):
        raise UserError(f"The option '{name}' applies to a dataset: give one, or omit the option.")
    config = DataConfig(cfg.data)
    paths = [source.path for source in config.val or config.labeled]
    for path in (path for path in paths if not os.path.exists(path)):
        raise UserError(
            f'There is no file or directory {path}, which has the validation images. If the data '
            'has moved, pass --data-root DIR; or give another dataset.'
        )
    data = load_run_data(cfg, ['val'], checkpoint)
    return EvaluationData(data, dict(dataset=', '.join(paths), split='val'))
