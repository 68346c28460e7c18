"""The record of which images a checkpoint was trained on, and the leakage check that reads it.

An image's key is the digest of its bytes where startup has decoded it, and otherwise a digest of
its base name and file size. Neither depends on its directory.
"""

import os
from collections.abc import Mapping, MutableMapping
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch

from mmssod.config.baseline import is_baseline
from mmssod.data.config import LEGACY_SPLIT_VERSION, DataConfig
from mmssod.data.fingerprints import (
    FINGERPRINT,
    compute_file_keys,
    compute_fingerprints,
)
from mmssod.data.hash_index import HashIndex
from mmssod.data.hold_out import HoldOut, RecordedSplit
from mmssod.data.load import PARTS, LoadedData, load_data
from mmssod.engine.checkpoint.io import Checkpoint, to_serializable
from mmssod.engine.run_directory import RunDirectory
from mmssod.errors import UserError
from mmssod.utils.containers import drop_none_values

TRAINING_PARTS = ('labeled', 'unlabeled')
# Stricter than in `mmssod.data.duplicates`, since the record has no thumbnails to verify a match.
MAX_HASH_DISTANCE = 12


def inherit_split_version(section: MutableMapping[str, Any], checkpoint: Checkpoint) -> None:
    """Give a `data` section without a `split_version` the checkpoint's, if it has its sources."""
    if checkpoint.is_native and section.get('split_version') is None:
        stored = checkpoint.meta['config'].get('data') or {}
        if stored.get('split_version') and stored.get('labeled') == to_serializable(
            section.get('labeled')
        ):
            section['split_version'] = stored['split_version']


def get_recorded_split(checkpoint: Checkpoint | None) -> RecordedSplit | None:
    """Return the `recorded` argument of `load_data`; None if `checkpoint` has no record."""
    if checkpoint is None or not checkpoint.is_native or 'split' not in checkpoint.content:
        return None
    record = checkpoint.content['split']
    return RecordedSplit(
        np.concatenate([record[f'{part}_keys'].numpy() for part in TRAINING_PARTS]),
        record['val_keys'].numpy(),
        HoldOut(**drop_none_values(checkpoint.meta['config']['data'].get('hold_out'))),
    )


class RunSplit:
    """The split of a run or test, compared with that of the checkpoint that it starts from.

    Args:
        data: The loaded images.
        section: The config's `data` section.
        checkpoint: The source of the initial weights, if any.

    Attributes:
        warnings: Messages about validation images that the weights were, or may be, trained on.
        metrics: Entries for `metrics.json` that say the same.
        previous_val_count: The number of validation images that also validated the checkpoint.
        is_leaked: (images,) mask of the validation images that the weights were trained on.
    """

    def __init__(
        self, data: LoadedData, section: Mapping[str, Any], checkpoint: Checkpoint | None
    ) -> None:
        self._data, self._root = data, DataConfig(section).root
        self._inherited_records: list[dict[str, Any]] = []
        self.is_leaked = np.zeros(len(data.val), bool)
        self._is_complete = True
        self.warnings: list[str] = []
        self.metrics: dict[str, Any] = {}
        self.previous_val_count = 0
        if checkpoint is None or not checkpoint.is_native:
            return
        previous_record = checkpoint.content.get('split') or _rebuild_record(checkpoint, self._root)
        self._is_complete = previous_record is not None and previous_record['is_complete']
        if previous_record is not None:
            self._inherited_records.append(previous_record)
            self._check_leakage(previous_record, checkpoint)
        if not self._is_complete:
            self.metrics['training_images_unknown'] = True
            self.warnings.append(
                f'The weights of {checkpoint.path} come from mmssod 0.1.0, which did not record '
                'its training images, and that data has since changed or moved. They may have '
                'been trained on these validation images: set data.val to images that are new.'
            )

    def _check_leakage(self, record: Mapping[str, Any], checkpoint: Checkpoint) -> None:
        images = self._data.val
        keys = [compute_file_keys(images.paths)]
        hashes = np.zeros(len(images), FINGERPRINT['hash'])
        if record['has_digests']:
            fingerprints = self._data.fingerprints.get('val')
            if fingerprints is None:
                fingerprints = compute_fingerprints(list(images.paths))
            keys.append(fingerprints['digest'])
            hashes = fingerprints['hash']
        was_val = np.isin(keys, record['val_keys'].numpy()).any(0)
        self.previous_val_count = int(was_val.sum())
        counts = {}
        for part in TRAINING_PARTS:
            is_match = np.isin(keys, record[f'{part}_keys'].numpy()).any(0)
            if not was_val.all():
                index = HashIndex(record[f'{part}_hashes'].numpy())
                is_match[index.find_pairs(hashes, MAX_HASH_DISTANCE)[:, 0]] = True
            counts[part] = int((is_match & ~was_val & ~self.is_leaked).sum())
            self.is_leaked |= is_match & ~was_val
        if leaked_count := sum(counts.values()):
            self.metrics['trained_on_images'] = leaked_count
            self.warnings.append(
                f'{checkpoint.path} was trained on {leaked_count} of the {len(images)} validation '
                f'images or on near-duplicates of them ({counts["labeled"]} as labeled images, '
                f'{counts["unlabeled"]} as unlabeled), such as '
                f'{images.paths[int(self.is_leaked.argmax())]}, so scores are optimistic. For '
                'unbiased ones, set data.val to other images.'
            )

    def add_leakage(self, other: 'RunSplit') -> None:
        """Include the findings for another checkpoint that the run learns from."""
        self._inherited_records += other._inherited_records
        self._is_complete &= other._is_complete
        self.warnings += other.warnings
        self.is_leaked |= other.is_leaked
        self.metrics |= other.metrics
        if self.is_leaked.any():
            self.metrics['trained_on_images'] = int(self.is_leaked.sum())

    @cached_property
    def record(self) -> dict[str, Any]:
        """The checkpoint's `split` entry, which includes the initial weights' training images."""
        record = _build_record(self._data, self.is_leaked)
        record['is_complete'] = self._is_complete
        for previous_record in self._inherited_records:
            record['has_digests'] |= previous_record['has_digests']
            for name in (
                f'{part}_{kind}' for part in TRAINING_PARTS for kind in ('keys', 'hashes')
            ):
                record[name] = _to_unique_tensor(
                    record[name].numpy(), previous_record[name].numpy()
                )
        return record

    def list_paths(self) -> dict[str, list[str]]:
        """Return the content of `split.json`: paths by part, relative to `data.root` if in it."""
        prefix = os.path.join(self._root, '')
        return {
            part: [path.removeprefix(prefix) for path in getattr(self._data, part).paths]
            for part in ('labeled', 'val')
        }


def _to_unique_tensor(*arrays: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.unique(np.concatenate(arrays), axis=0))


def _build_record(data: LoadedData, is_leaked: np.ndarray) -> dict[str, Any]:
    record: dict[str, Any] = {'is_complete': True, 'has_digests': bool(data.fingerprints)}
    for part in PARTS:
        fingerprints = data.fingerprints.get(part, np.zeros(0, FINGERPRINT))
        file_keys = compute_file_keys(islice(getattr(data, part).paths, len(fingerprints), None))
        keys = np.concatenate([fingerprints['digest'], file_keys])
        if part == 'val':
            record['val_keys'] = _to_unique_tensor(keys[~is_leaked])
        else:
            record[f'{part}_keys'] = _to_unique_tensor(keys)
            record[f'{part}_hashes'] = _to_unique_tensor(fingerprints['hash'])
    return record


def _rebuild_record(checkpoint: Checkpoint, root: str) -> dict[str, Any] | None:
    """Recompute the split of a 0.1.0 checkpoint; None if its data has changed or is missing."""
    config = checkpoint.meta['config']
    parts = ('labeled', 'val') if is_baseline(config['model']) else PARTS
    section = {**config['data'], 'split_version': LEGACY_SPLIT_VERSION}
    start_records = RunDirectory(checkpoint.path.parent).read_history('start')
    for candidate_root in dict.fromkeys([root, section.get('root')]):
        try:
            data = load_data({**section, 'root': candidate_root}, parts)
        except (UserError, OSError):
            continue
        counts = {'labeled': len(data.labeled), 'val': len(data.val)}
        if not start_records or counts.items() <= start_records[0].items():
            record = _build_record(data, np.zeros(len(data.val), bool))
            # Without the history, a changed hold-out cannot be detected.
            record['is_complete'] = bool(start_records or section.get('val'))
            return record
    return None
