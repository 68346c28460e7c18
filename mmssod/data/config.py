"""Validation and path resolution of a config's `data` section."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from mmssod.data.classes import resolve_required_classes, validate_class_names
from mmssod.data.formats.reader import OPTIONS as READER_OPTIONS
from mmssod.data.frame_cache import VideoOptions
from mmssod.data.hold_out import HoldOut
from mmssod.data.splits import SPLITS, Split
from mmssod.data.tiling import Tiling
from mmssod.errors import UserError
from mmssod.utils.validation import (
    validate_choice,
    validate_flag,
    validate_integer,
    validate_number,
    validate_path,
    validate_section,
)

# `scale` is read by the views.
KEYS = (
    *('root', 'classes', 'subset', 'fold', 'scale', 'labeled', 'unlabeled', 'val'),
    *('hold_out', 'split', 'split_version', 'intensity_range', 'tiling', 'video'),
)
# Version 1 ranks the images by name for the hold-out, and detects only byte-identical copies.
# In version 2, a sequence follows a frame that a hash selects; in version 3, its first frame.
LEGACY_SPLIT_VERSION, SPLIT_VERSION = 1, 3
MIN_TILE_SIDE = 32


def parse_tiling(section: Mapping[str, Any] | None, key: str = 'data.tiling') -> Tiling | None:
    """Validate a `data.tiling` section. None disables tiling."""
    if section is None:
        return None
    entries = validate_section(key, section, [field.name for field in fields(Tiling)], ['size'])
    size = entries.pop('size')
    width, height = size if isinstance(size, list | tuple) and len(size) == 2 else (size, size)
    for side in (width, height):
        validate_integer(f'A side of {key}.size', side, MIN_TILE_SIDE)
    tiling = Tiling((width, height), **entries)
    validate_number(f'{key}.overlap', tiling.overlap, 0.1, 0.75)
    validate_flag(f'{key}.pyramid', tiling.pyramid)
    validate_number(f'{key}.max_background', tiling.max_background, 0, 1)
    return tiling


@dataclass
class Source:
    """One entry of `data.labeled`, `data.val` or `data.unlabeled`."""

    key: str  # dotted config key
    path: str
    images: str | None
    options: dict[str, Any]  # keyword arguments of `read_annotation_dataset`
    holding: tuple[str, ...] | None


class DataConfig:
    """The parsed `data` section. Every key is validated before any file is read."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        entries = validate_section('data', data, KEYS)
        self.root = os.path.abspath(validate_path('data.root', entries.get('root', '.')))
        self.fold = validate_integer('data.fold', entries.get('fold', 1), low=0)
        self.tiling = parse_tiling(entries.get('tiling'))
        video = validate_section(
            'data.video', entries.get('video', {}), ['interval', 'cache_size_gb']
        )
        self.video = VideoOptions(**video)
        self.classes: tuple[str, ...] | None = None
        self.subset: str | None = None
        self.split_version = entries.get('split_version', SPLIT_VERSION)
        if self.split_version not in range(LEGACY_SPLIT_VERSION, SPLIT_VERSION + 1):
            raise UserError(f'data.split_version must be 1, 2 or 3, not {self.split_version!r}.')
        self.hold_out: HoldOut | None = None
        self.split: Split | None = None
        if 'classes' in entries:
            self.classes = validate_class_names('data.classes', entries['classes'])
        if 'subset' in entries:
            self.subset = validate_choice('data.subset', entries['subset'], ['boxes', 'images'])
        self.labeled = self._parse_labeled('data.labeled', entries.get('labeled', []))
        self.val = self._parse_labeled('data.val', entries.get('val', []))
        self.unlabeled = self._parse_unlabeled(entries.get('unlabeled', {}))
        if 'hold_out' in entries:
            if self.val:
                raise UserError('data.val and data.hold_out are both set: set one of them to None.')
            options = validate_section('data.hold_out', entries['hold_out'], ['share', 'seed'])
            self.hold_out = HoldOut(**options)
        if 'split' in entries:
            split = entries['split']
            if path := validate_section('data.split', split).get('path'):
                split = {**split, 'path': self._resolve_path('data.split.path', path)}
            self.split = SPLITS.build(split, 'data.split')

    def _parse_labeled(self, key: str, section: Any) -> list[Source]:
        """Parse one source, or a list of sources in ascending order of precedence."""
        if not isinstance(section, list | tuple):
            return [self._parse_source(key, section, READER_OPTIONS)]
        return [
            self._parse_source(f'{key}.{index}', entry, READER_OPTIONS)
            for index, entry in enumerate(section)
            if entry is not None
        ]

    def _parse_unlabeled(self, section: Any) -> list[Source]:
        entries = validate_section('data.unlabeled', section)
        if not all(isinstance(entry, Mapping) for entry in entries.values()):
            raise UserError(
                "Each source in data.unlabeled has a name: write dict(photos=dict(path='...')), "
                'or --cfg-options data.unlabeled.photos.path=...'
            )
        return [
            self._parse_source(f'data.unlabeled.{name}', entry, ('holding',))
            for name, entry in entries.items()
        ]

    def _parse_source(self, key: str, section: Any, options: tuple[str, ...]) -> Source:
        entries = validate_section(key, section, ('path', 'images', *options), ['path'])
        path = self._resolve_path(f'{key}.path', entries.pop('path'))
        if (images := entries.pop('images', None)) is not None:
            images = self._resolve_path(f'{key}.images', images)
        for option in entries.keys() & READER_OPTIONS:
            entries[option] = str(entries[option])
        if (holding := entries.pop('holding', None)) is not None:
            holding = resolve_required_classes(f'{key}.holding', holding)
        return Source(key, path, images, entries, holding)

    def _resolve_path(self, key: str, value: Any) -> str:
        return os.path.normpath(os.path.join(self.root, validate_path(key, value)))
