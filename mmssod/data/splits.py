"""Splits, which select the training images that keep their labels.

A seeded split depends only on the fold and the image names: not on their order, the dataset's
location or NumPy's version.
"""

import hashlib
import json
import math
import os
from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

import numpy as np

from mmssod.data.files import read_small_file
from mmssod.data.formats.coco import iter_image_batches
from mmssod.data.formats.image_finder import resolve_existing_path
from mmssod.data.image_set import ImageSet
from mmssod.errors import UserError
from mmssod.utils.registry import Registry
from mmssod.utils.validation import validate_integer, validate_positive

LABELED, UNLABELED, UNUSED = 1, 0, -1
SPLITS = Registry()


class Split(Protocol):
    """Interface of the classes in `SPLITS`, which `data.split` selects by `type`."""

    def __call__(self, images: ImageSet, fold: int, usable: np.ndarray) -> np.ndarray:
        """Assign a role to each image.

        Args:
            images: The N annotated training images.
            fold: The value of `data.fold`.
            usable: (N,) bool. The other images are removed afterward, so avoid labeling them.

        Returns:
            (N,) integers, each `LABELED`, `UNLABELED` or `UNUSED`.
        """


def get_hash_permutation(images: ImageSet, seed: str) -> np.ndarray:
    """Return the image indices, sorted by a hash of `seed` and the path below their common root."""
    paths = [path.replace(os.sep, '/') for path in images.paths]
    start = os.path.commonprefix(paths).rfind('/') + 1  # noqa: RUF071
    digests = [hashlib.sha256(os.fsencode(f'{seed}/{path[start:]}')).digest() for path in paths]
    return np.argsort(np.array(digests, 'S32'), kind='stable')


def find_class_images(images: ImageSet, order: np.ndarray) -> dict[str, np.ndarray]:
    """Map each class, rarest first, to the indices in `order` with a regular box of it."""
    is_regular = ~(images.crowd | images.difficult)
    box_images, labels = images.box_images[is_regular], images.labels[is_regular]
    indices_by_class = {
        name: order[np.isin(order, box_images[labels == label])]
        for label, name in enumerate(images.classes)
    }
    return dict(
        sorted(indices_by_class.items(), key=lambda item: (len(item[1]), item[0].casefold()))
    )


def _assign_roles(images: ImageSet, labeled: np.ndarray) -> np.ndarray:
    roles = np.full(len(images), UNLABELED)
    roles[labeled] = LABELED
    return roles


@SPLITS.register_module()
@dataclass
class Percent:
    """Label `percent` percent of the images, rounded down but at least one."""

    percent: float

    def __post_init__(self) -> None:
        validate_positive('data.split.percent', self.percent, 100)

    def __call__(self, images: ImageSet, fold: int, usable: np.ndarray) -> np.ndarray:
        count = max(1, math.floor(len(images) * Fraction(str(self.percent)) / 100))
        order = get_hash_permutation(images, f'fold {fold}')
        return _assign_roles(images, order[usable[order]][:count])


@SPLITS.register_module()
@dataclass
class PerClass:
    """Label `images` images per class. An image counts toward the quota of one class only."""

    images: int

    def __post_init__(self) -> None:
        validate_integer('data.split.images', self.images)

    def __call__(self, images: ImageSet, fold: int, usable: np.ndarray) -> np.ndarray:
        order = get_hash_permutation(images, f'fold {fold}')
        is_labeled = np.zeros(len(images), bool)
        for name, candidates in find_class_images(images, order[usable[order]]).items():
            unselected_indices = candidates[~is_labeled[candidates]]
            if len(unselected_indices) < self.images:
                raise UserError(
                    f'data.split.images={self.images} is too high: only '
                    f"{len(unselected_indices)} are left for '{name}'. Lower it."
                )
            is_labeled[unselected_indices[: self.images]] = True
        return _assign_roles(images, is_labeled)


@SPLITS.register_module()
@dataclass
class Published:
    """Unbiased Teacher's COCO folds, from its COCO_supervision.txt; `fold` is that file's seed."""

    path: str
    percent: float

    def __post_init__(self) -> None:
        validate_positive('data.split.percent', self.percent, 100)

    def __call__(self, images: ImageSet, fold: int, usable: np.ndarray) -> np.ndarray:
        table = self._read_table()
        if self.percent not in table:
            raise UserError(
                f'{self.path} has no {self.percent:g}% split: choose a percent from '
                f'{", ".join(f"{percent:g}" for percent in table)}.'
            )
        if fold not in table[self.percent]:
            raise UserError(
                f'{self.path} has no fold {fold}: choose from '
                f'{", ".join(map(str, table[self.percent]))}.'
            )
        positions = table[self.percent][fold]
        max_position = max(
            item.max(initial=0) for folds in table.values() for item in folds.values()
        )
        # The file indexes the images that have a non-crowd box, sorted by id.
        annotated_indices = np.unique(images.box_images[~images.crowd])
        annotated_indices = annotated_indices[np.argsort(images.ids[annotated_indices])]
        expected_count = len(annotated_indices) * self.percent / 100
        if abs(len(positions) - expected_count) >= 1 or max_position >= len(annotated_indices):
            raise UserError(
                f'{self.path} was not made for these {len(annotated_indices):,} annotated '
                "images: use it with COCO's whole instances_train2017.json, or use seeded folds "
                'instead.'
            )
        roles = np.full(len(images), UNUSED)
        roles[annotated_indices] = UNLABELED
        roles[annotated_indices[positions]] = LABELED
        return roles

    def _read_table(self) -> dict[float, dict[int, np.ndarray]]:
        json_bytes = read_small_file(resolve_existing_path(self.path))
        try:
            return {
                float(percent): {
                    int(fold): np.array(item, np.uint32) for fold, item in folds.items()
                }
                for percent, folds in json.loads(json_bytes).items()
            }
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise UserError(
                f"{self.path} is not Unbiased Teacher's COCO_supervision.txt: download it again."
            ) from error


@SPLITS.register_module()
@dataclass
class Coco35k:
    """Label the images of train2017 that are also in `path`, which is instances_val2014.json."""

    path: str

    def __call__(self, images: ImageSet, fold: int, usable: np.ndarray) -> np.ndarray:
        ids = [
            image.id
            for batch in iter_image_batches(resolve_existing_path(self.path))
            for image in batch
        ]
        is_shared = np.isin(images.ids, [id_ for id_ in ids if isinstance(id_, int)])
        if is_shared.all() or not is_shared.any():
            raise UserError(
                f'{self.path} has {"all" if is_shared.any() else "none"} of the training images: '
                'COCO-35k splits instances_train2017.json by instances_val2014.json.'
            )
        return _assign_roles(images, is_shared)
