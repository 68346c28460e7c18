"""Loading the labeled, unlabeled and validation images of a config's `data` section."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, compress
from typing import Any

import numpy as np
from numpy.lib.recfunctions import repack_fields

from mmssod.data.classes import (
    find_classes,
    find_images_with_classes,
    find_unmatched_classes,
    is_background_name,
    remap_classes,
)
from mmssod.data.config import LEGACY_SPLIT_VERSION, DataConfig, Source
from mmssod.data.duplicates import ExactDuplicateIndex, NearDuplicateIndex
from mmssod.data.fingerprints import FINGERPRINT, compute_fingerprints, get_file_size
from mmssod.data.formats import ParseResult, read_annotation_dataset, read_unlabeled
from mmssod.data.formats.unlabeled import make_unlabeled_set
from mmssod.data.frame_cache import EXCLUSION_SECONDS, extract_frames, find_adjacent_frames
from mmssod.data.hold_out import HoldOut, RecordedSplit, select_hold_out
from mmssod.data.image_set import ImageSet, PackedPaths
from mmssod.data.labeled_sources import merge_sources
from mmssod.data.merging import merge_image_sets
from mmssod.data.problems import DataIssue, format_truncated_list
from mmssod.data.splits import LABELED, UNLABELED, UNUSED
from mmssod.errors import UserError
from mmssod.utils.validation import format_suggestion

PARTS = ('labeled', 'unlabeled', 'val')
# A larger unlabeled pool would delay the first step, so it is checked image by image on loading.
MAX_EAGER_IMAGES = 10_000
MAX_EAGER_BYTES = 256 * 2**20
MAX_EAGER_IMAGES_WITHOUT_DECODING = 250_000
MIN_VAL_IMAGES = 50
_NO_FINGERPRINTS = np.zeros(0, FINGERPRINT)


@dataclass
class LoadedData:
    """The loaded image sets. Those that were not requested are empty."""

    classes: tuple[str, ...]
    labeled: ImageSet = field(default_factory=make_unlabeled_set)
    unlabeled: ImageSet = field(default_factory=make_unlabeled_set)
    val: ImageSet = field(default_factory=make_unlabeled_set)
    dropped: int = 0  # empty boxes in the annotation files that were read
    problems: list[DataIssue] = field(default_factory=list)
    # Set if the unlabeled pool was too large to compare with the validation images at startup.
    # Its consumer must then skip each image for which `find_original(path)` is not None.
    val_index: ExactDuplicateIndex | NearDuplicateIndex | None = None
    # By part, the `digest` and `hash` of its leading images, as far as they were computed.
    fingerprints: dict[str, np.ndarray] = field(default_factory=dict)


def load_data(
    data: Mapping[str, Any], parts: Collection[str] = PARTS, recorded: RecordedSplit | None = None
) -> LoadedData:
    """Load the requested parts, reading each annotation file at most once.

    Training images always need the validation images, whose duplicates they exclude. With
    `parts=['val']` and no `classes`, the classes may be those of the validation file alone.

    Args:
        data: The config's `data` section.
        parts: A subset of `PARTS`.
        recorded: A checkpoint's split, whose images keep their side of the hold-out.
    """
    if not set(parts) <= set(PARTS):
        raise ValueError(f'parts must be among {PARTS}, not {parts!r}')
    training = 'labeled' in parts or 'unlabeled' in parts
    loader = _Loader(DataConfig(data), training, recorded)
    loaded_parts = {part: getattr(loader, part) for part in PARTS if part in parts}
    return LoadedData(
        loader.classes,
        **loaded_parts,
        dropped=loader.dropped,
        problems=loader.problems,
        val_index=loader.deferred_val_index,
        fingerprints={
            part: repack_fields(fingerprints[['digest', 'hash']])
            for part, fingerprints in loader.fingerprints.items()
            if part in parts
        },
    )


def load_withheld_truth(data: Mapping[str, Any]) -> ImageSet:
    """Return the images that `data.split` leaves unlabeled, with their ground-truth boxes.

    This serves to evaluate pseudo-labels; training never calls it. The images are a prefix of
    `LoadedData.unlabeled`, in the same order.
    """
    return _Loader(DataConfig(data), training=True).select(UNLABELED)


class _Loader:
    def __init__(
        self, config: DataConfig, training: bool, recorded: RecordedSplit | None = None
    ) -> None:
        self.config, self._recorded = config, recorded
        self.dropped = 0
        self.problems: list[DataIssue] = []
        self.deferred_val_index: ExactDuplicateIndex | NearDuplicateIndex | None = None
        self.fingerprints: dict[str, np.ndarray] = {}
        self.is_legacy = config.split_version == LEGACY_SPLIT_VERSION
        # 'train' and 'val' as they were read, each with its name for messages.
        self.files: dict[str, tuple[str, ImageSet]] = {}
        self._hold_out_paths: set[str] = set()  # The 'train' images that may be held out.
        self._is_single_group = False  # The hold-out had to divide a group of near-duplicates.
        self._source_paths: list[PackedPaths] = []  # The 'train' images of each labeled source.
        if config.val:
            self._add_sources(config.val, [{'val': _read_val(source)} for source in config.val])
        if training or not config.val:
            self._add_sources(config.labeled, self._read_labeled_sources(training))
        _, first_images = self.files.get('train') or self.files['val']
        self.classes = config.classes or first_images.classes
        self._check_classes()

    def _add_sources(self, sources: list[Source], parts: list[dict[str, ParseResult]]) -> None:
        names = [source.path for source in sources]
        merged, is_unassigned = merge_sources(parts, names)
        for part, result in merged.items():
            prefix = 'the validation part of ' if part == 'val' and not self.config.val else ''
            self.files[part] = prefix + ', '.join(names), result.images
            self.dropped += result.dropped
            self.problems += result.problems
        if 'train' in merged and not self.config.val:
            self._hold_out_paths = set(compress(merged['train'].images.paths, is_unassigned))
            self._source_paths = [item['train'].images.paths for item in parts if 'train' in item]

    def _read_labeled_sources(self, training: bool) -> list[dict[str, ParseResult]]:
        """Read the training part, the validation part or both of each source in `data.labeled`."""
        sources = self.config.labeled
        if not sources:
            raise UserError("data.labeled is missing: set it to dict(path='ANNOTATIONS').")
        if self.config.val or self.config.hold_out:
            return [_read_parts(source, 'train') for source in sources]
        if training or len(sources) > 1:
            return [_read_parts(source, 'train', 'val') for source in sources]
        return [_read_parts(sources[0], 'val') or _read_parts(sources[0], 'train')]

    def _check_classes(self) -> None:
        config = self.config
        for file, images in self.files.values():
            for name in [] if config.subset else find_unmatched_classes(images, self.classes):
                class_source = 'data.classes' if config.classes else self.files['train'][0]
                raise UserError(
                    f"{file} has boxes of '{name}', which is not a class of {class_source}. "
                    f'{format_suggestion(name, self.classes)} Correct the name, list every '
                    'class in data.classes, or set data.subset=boxes to drop such boxes.'
                )
        if 'train' in self.files:
            image_sets = [images for _, images in self.files.values()]
            is_known = np.any(
                [find_classes(self.classes, image_set.classes) >= 0 for image_set in image_sets],
                axis=0,
            )
            file, pool = self.files['train']
            for label in np.flatnonzero(~is_known):
                if is_background_name(name := self.classes[label]):
                    continue  # The readers drop this placeholder class.
                raise UserError(
                    f"data.classes lists '{name}', which is not a class of {file}. "
                    f'{format_suggestion(name, pool.classes)}'
                )

    def _select_classes(self, part: str) -> ImageSet:
        images = remap_classes(self.files[part][1], self.classes)
        if self.config.subset == 'images':
            return images.select(np.unique(images.box_images))
        return images

    @cached_property
    def _pool(self) -> ImageSet:
        """The 'train' images, including those that will be held out."""
        return self._select_classes('train')

    @cached_property
    def _pool_fingerprints(self) -> np.ndarray:
        return compute_fingerprints(list(self._pool.paths))

    def _find_first_sources(self) -> np.ndarray:
        """Return, for each image in `_pool`, the index of the first source with the same bytes."""
        pool_digests = self._pool_fingerprints['digest'].tolist()
        digests = dict(zip(self._pool.paths, pool_digests))
        overridden_paths = [
            p for paths in self._source_paths[:-1] for p in paths if p not in digests
        ]
        digests.update(
            zip(overridden_paths, compute_fingerprints(overridden_paths)['digest'].tolist())
        )
        first_sources: dict[int | None, int] = {}
        for index, paths in enumerate(self._source_paths):
            for path in paths:
                first_sources.setdefault(digests.get(path), index)
        return np.array([first_sources[digest] for digest in pool_digests])

    @cached_property
    def _is_held_out(self) -> np.ndarray:
        """A mask of the validation images in `_pool`."""
        mask = np.zeros(len(self._pool), bool)
        candidates = np.flatnonzero([path in self._hold_out_paths for path in self._pool.paths])
        if not len(candidates):
            return mask
        images, options = self._pool.select(candidates), self.config.hold_out or HoldOut()
        has_val_part = 'val' in self.files
        if self.is_legacy:
            mask[candidates] = options.select_by_rank(images)
        else:
            fingerprints = self._pool_fingerprints[candidates]
            source_indices = self._find_first_sources()[candidates]
            mask[candidates], problems, self._is_single_group = select_hold_out(
                images,
                fingerprints,
                source_indices,
                options,
                has_val_part,
                self._recorded,
                self.config.split_version != 2,
            )
            self.problems += problems
        if has_val_part:
            return mask
        if mask.all() or not mask.any():
            raise UserError(
                f'{len(images)} labeled image(s) cannot be divided between training and '
                'validation: label more distinct images, or name a validation set in data.val.'
            )
        if mask.sum() < MIN_VAL_IMAGES:
            message = (
                f'Only {mask.sum()} of the images could be held out for validation, so '
                f'scores will be rough: {MIN_VAL_IMAGES} or more reduce their variance.'
            )
            self.problems.insert(0, DataIssue('', message))
        return mask

    @cached_property
    def val(self) -> ImageSet:
        image_sets = [self._select_classes('val')] if 'val' in self.files else []
        if self._hold_out_paths or not image_sets:
            image_sets.append(self._pool.select(np.flatnonzero(self._is_held_out)))
        images, problems = merge_image_sets(image_sets, ['a validation part', 'the hold-out'])
        self.problems += problems
        if not self.is_legacy and 'val' not in self.files:
            self.fingerprints['val'] = self._pool_fingerprints[self._is_held_out]
        self._check_boxes(images, 'validation', 'scored')
        return images

    @cached_property
    def labeled(self) -> ImageSet:
        images = self.select(LABELED)
        self._check_boxes(images, 'labeled', 'learned')
        return images

    def _check_boxes(self, images: ImageSet, part: str, verb: str) -> None:
        counts = np.bincount(images.labels[~images.crowd], minlength=len(self.classes))
        if not counts.any():
            raise UserError(
                f'The {len(images)} {part} images have no boxes, so nothing can be {verb}: '
                'check the annotations, data.classes and data.split.'
            )
        if missing_classes := [name for name, count in zip(self.classes, counts) if not count]:
            self.problems.append(
                DataIssue(
                    '',
                    f'The {part} images have no boxes of '
                    f'{format_truncated_list(missing_classes, 10)}, which cannot be {verb}.',
                )
            )

    @cached_property
    def _val_index(self) -> ExactDuplicateIndex | NearDuplicateIndex:
        paths = list(self.val.paths)
        if self.is_legacy:
            return ExactDuplicateIndex(paths)
        if 'val' not in self.fingerprints:
            self.fingerprints['val'] = compute_fingerprints(paths)
        return NearDuplicateIndex(paths, self.fingerprints['val'])

    def _compute_non_duplicate_mask(self, paths: list[str], fingerprints: np.ndarray) -> np.ndarray:
        """Return a mask of the images that duplicate no validation image; report the others."""
        originals = self._val_index.find_originals(paths, fingerprints)
        for path, original in zip(paths, originals):
            if original is not None:
                description = (
                    'a validation image'
                    if path == original
                    else f'a copy or near-duplicate of the validation image {original}'
                )
                self.problems.append(DataIssue(path, f'is {description}; excluded from training'))
        return np.array([original is None for original in originals], bool)

    @cached_property
    def _roles(self) -> np.ndarray:
        """The role of each image in `_pool`; `UNUSED` for validation images and their copies."""
        indices = np.flatnonzero(~self._is_held_out)
        images = self._pool.select(indices)
        fingerprints = _NO_FINGERPRINTS if self.is_legacy else self._pool_fingerprints[indices]
        if self._is_single_group:
            is_usable = np.ones(len(images), bool)
        else:
            is_usable = self._compute_non_duplicate_mask(list(images.paths), fingerprints)
        if len(images) and not is_usable.any():
            raise UserError(
                'Every labeled image is also a validation image, so none is left to train on: '
                'name other images in data.val, or set data.val=None to hold some out.'
            )
        if isinstance(self._val_index, NearDuplicateIndex):
            # Similar unlabeled images are excluded too, unless the scene is in the labeled
            # training images anyway: with a fixed camera, that would exclude all of them.
            _, shared_indices, _ = self._val_index.find_pairs(fingerprints[is_usable])
            self._val_index.matches_similar[:] = True
            self._val_index.matches_similar[shared_indices] = False
        split, roles = self.config.split, np.full(len(self._pool), UNUSED)
        roles[indices] = split(images, self.config.fold, is_usable) if split else LABELED
        roles[indices[~is_usable]] = UNUSED
        if not self.is_legacy:
            self.fingerprints['labeled'] = self._pool_fingerprints[roles == LABELED]
            self.fingerprints['unlabeled'] = self._pool_fingerprints[roles == UNLABELED]
        return roles

    def select(self, role: int) -> ImageSet:
        return self._pool.select(np.flatnonzero(self._roles == role))

    @cached_property
    def unlabeled(self) -> ImageSet:
        withheld_images = self.select(UNLABELED)
        video_paths: list[str] = []
        sources = [self._read_unlabeled(source, video_paths) for source in self.config.unlabeled]
        if video_paths:
            sources.append(self._read_video_frames(video_paths, not any(map(len, sources))))
        if self._is_too_large_for_startup(sources):
            self.deferred_val_index = self._val_index
        else:
            sources = list(map(self._exclude_val_duplicates, sources))
        return _concatenate_unlabeled([withheld_images, *sources])

    def _read_video_frames(self, paths: list[str], is_required: bool) -> ImageSet:
        """Sample the videos, except around the frames that are validation images."""
        videos, problems = extract_frames(paths, self.config.video)
        if not videos and is_required:
            raise UserError(f'data.unlabeled has no readable image or video. {problems[0]}.')
        self.problems += problems
        fingerprints = self.fingerprints.get('val')
        if fingerprints is None:
            fingerprints = compute_fingerprints(list(self.val.paths))
        masks = find_adjacent_frames(videos, fingerprints['hash'])
        for video, mask in zip(videos, masks):
            if mask.any():
                message = (
                    f'{mask.sum():,} of {len(mask):,} sampled frames are within '
                    f'{EXCLUSION_SECONDS:g} s of a validation image; excluded from training'
                )
                self.problems.append(DataIssue(video.path, message))
        frames = (compress(video.frame_paths, ~mask) for video, mask in zip(videos, masks))
        return make_unlabeled_set(PackedPaths(chain.from_iterable(frames)))

    def _is_too_large_for_startup(self, sources: list[ImageSet]) -> bool:
        count = sum(map(len, sources))
        if self.is_legacy:
            return count > MAX_EAGER_IMAGES_WITHOUT_DECODING
        paths = chain.from_iterable(source.paths for source in sources)
        return count > MAX_EAGER_IMAGES or sum(map(get_file_size, paths)) > MAX_EAGER_BYTES

    def _exclude_val_duplicates(self, images: ImageSet) -> ImageSet:
        paths = list(images.paths)
        fingerprints = _NO_FINGERPRINTS if self.is_legacy else compute_fingerprints(paths)
        is_usable = self._compute_non_duplicate_mask(paths, fingerprints)
        if not self.is_legacy:
            previous_fingerprints = self.fingerprints['unlabeled']
            self.fingerprints['unlabeled'] = np.concatenate(
                [previous_fingerprints, fingerprints[is_usable]]
            )
        return images.select(np.flatnonzero(is_usable))

    def _read_unlabeled(self, source: Source, video_paths: list[str]) -> ImageSet:
        if source.holding is None:
            return read_unlabeled(source.path, source.images, video_paths)
        labeled = [
            (labeled_source.path, labeled_source.images) for labeled_source in self.config.labeled
        ]
        is_already_loaded = labeled == [(source.path, source.images)]
        images = (
            self.files['train'][1]
            if is_already_loaded
            else _read_parts(source, 'train')['train'].images
        )
        return images.select(
            find_images_with_classes(images, source.holding, f'{source.key}.holding', source.path)
        )


def _read_parts(source: Source, *parts: str) -> dict[str, ParseResult]:
    return read_annotation_dataset(source.path, source.images, splits=parts, **source.options)


def _read_val(source: Source) -> ParseResult:
    """Read the source's validation part or, if it has none, all of it."""
    return _read_parts(source, 'val').get('val') or _read_parts(source, 'train')['train']


def _concatenate_unlabeled(image_sets: list[ImageSet]) -> ImageSet:
    """Concatenate `image_sets`, dropping their annotations."""
    image_sets = [image_set for image_set in image_sets if len(image_set)] or [make_unlabeled_set()]
    if len(image_sets) == 1:
        return make_unlabeled_set(image_sets[0].paths, image_sets[0].sizes, image_sets[0].ids)
    paths = PackedPaths(chain.from_iterable(image_set.paths for image_set in image_sets))
    return make_unlabeled_set(paths, np.concatenate([image_set.sizes for image_set in image_sets]))
