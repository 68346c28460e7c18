"""The default hold-out: a hash of each image's content decides whether it is a validation image.

Near-duplicates and the frames of a sequence form a group, which follows one representative.
"""

import os
import re
from dataclasses import dataclass

import numpy as np

from mmssod.data.duplicates import NearDuplicateIndex
from mmssod.data.fingerprints import compute_digest, compute_file_keys
from mmssod.data.image_set import ImageSet
from mmssod.data.problems import DataIssue
from mmssod.data.sequences import find_consecutive_frames, find_numbered_series, parse_name
from mmssod.data.splits import find_class_images, get_hash_permutation
from mmssod.utils.validation import validate_integer, validate_positive

MAX_GROUP_FRACTION = 0.8  # A larger group leaves too few other images to train or validate on.
MIN_SPLIT_SERIES_LENGTH = 10
ROBOFLOW_SUFFIX = re.compile(r'\.rf\.[0-9a-f]{32}\.\w+$')


@dataclass
class HoldOut:
    """The options of `data.hold_out`. `select_hold_out` is the default selection."""

    share: float = 0.2
    seed: int = 0

    def __post_init__(self) -> None:
        validate_positive('data.hold_out.share', self.share, 0.9)
        validate_integer('data.hold_out.seed', self.seed, low=0)

    def select_by_rank(self, images: ImageSet) -> np.ndarray:
        """Return the mask of held-out images for `data.split_version=1`.

        The share is exact and every class is on both sides where possible, but adding an image
        can move any other.
        """
        order = get_hash_permutation(images, f'hold-out {self.seed}')
        class_image_indices = [
            item for item in find_class_images(images, order).values() if len(item)
        ]
        is_held_out, is_reserved = np.zeros(len(images), bool), np.zeros(len(images), bool)
        for candidates in class_image_indices:
            if not is_reserved[candidates].any():
                is_reserved[candidates[-1]] = True
        for candidates in class_image_indices:
            if not is_held_out[candidates].any() and is_held_out.sum() < len(images) // 2:
                is_held_out[candidates[~is_reserved[candidates]][:1]] = True
        missing_count = max(1, round(len(images) * self.share)) - is_held_out.sum()
        is_held_out[order[~(is_held_out | is_reserved)[order]][: max(0, missing_count)]] = True
        return is_held_out


@dataclass(frozen=True)
class RecordedSplit:
    """The digests or file keys of a checkpoint's images, and its `data.hold_out`."""

    training_keys: np.ndarray
    val_keys: np.ndarray
    options: HoldOut


def select_hold_out(
    images: ImageSet,
    fingerprints: np.ndarray,
    source_indices: np.ndarray,
    options: HoldOut,
    allow_empty: bool = False,
    recorded: RecordedSplit | None = None,
    follows_first_frame: bool = True,
) -> tuple[np.ndarray, list[DataIssue], bool]:
    """Select the validation images.

    Args:
        images: The labeled images.
        fingerprints: One per image.
        source_indices: Per image, the index of the first source that has it.
        options: The expected share and the seed.
        allow_empty: Whether other validation images exist, so that none is required here.
        recorded: The split of the initial weights, which takes precedence over the hash rule.
        follows_first_frame: False for `data.split_version=2`; see `_find_representatives`.

    Returns:
        A mask of the held-out images, a problem for each exception to the hash rule, and whether
        one group has all boxes, so that near-duplicates must be on both sides.
    """
    paths = list(images.paths)
    digests = fingerprints['digest'].tolist()
    hashes = np.array([compute_digest(f'{options.seed}/{digest}'.encode()) for digest in digests])
    keys = hashes / 2.0**64 + 0.5  # Uniform in [0, 1]; below `share` is held out.
    queries, targets, is_copy = NearDuplicateIndex(paths, fingerprints).find_pairs(fingerprints)
    series = find_numbered_series(paths)
    similar_pairs = np.stack([queries, targets], 1)
    frame_pairs = find_consecutive_frames(paths, series, fingerprints['thumbnail'])
    groups = _find_components(
        len(paths), np.concatenate([similar_pairs, frame_pairs, _find_augmented_copies(paths)])
    )

    problems = []
    is_in_largest_group = groups == np.bincount(groups).argmax()
    if is_in_largest_group.sum() > max(MAX_GROUP_FRACTION * len(paths), MIN_SPLIT_SERIES_LENGTH):
        identical_pairs = similar_pairs[
            fingerprints['digest'][queries] == fingerprints['digest'][targets]
        ]
        is_numbered = np.zeros(len(paths), bool)
        for indices in map(np.array, series):
            if len(indices := indices[is_in_largest_group[indices]]) >= MIN_SPLIT_SERIES_LENGTH:
                keys[indices] = 1 - (np.arange(len(indices)) + 0.5) / len(indices)
                is_numbered[indices] = True
        # Copies within a series are usually its static frames, and would rejoin all of it.
        copy_pairs = similar_pairs[is_copy & ~is_numbered[similar_pairs].all(1)]
        subgroups = _find_components(len(paths), np.concatenate([identical_pairs, copy_pairs]))
        groups = np.where(is_in_largest_group, subgroups + len(paths), groups)
        problems.append(_report_shared_scene(is_in_largest_group))
    # A few similar images, or a chain of copies, would otherwise leave nothing to validate on.
    if is_single_group := not allow_empty and len(set(groups[images.box_images])) == 1:
        problems = [_report_shared_scene(groups == groups[images.box_images[0]])]
        groups = np.unique(digests, return_inverse=True)[1]

    keys_by_hash, keys_by_frame = (
        keys[_find_representatives(images, digests, source_indices, groups, use_frame_numbers)]
        for use_frame_numbers in (False, True)
    )
    keys = keys_by_frame if follows_first_frame else keys_by_hash
    if recorded is not None:
        is_trained, is_val = _find_recorded_groups(paths, digests, groups, recorded)
        # A version 2 checkpoint does not state its version, and may not record withheld images.
        if np.array_equal(
            is_val, _apply_constraints(images, groups, keys_by_hash, options.share, allow_empty)
        ):
            keys = keys_by_hash
        # If every box was trained on, no split is unbiased, and the leakage check reports that.
        if allow_empty or not is_trained[images.box_images].all():
            pinned_keys = keys + is_trained - (is_val & (recorded.options == options))
            if pinned_count := ((pinned_keys < options.share) != (keys < options.share)).sum():
                message = (
                    f'{pinned_count:,} image(s) follow the split of the checkpoint instead of '
                    'data.hold_out, so that no validation image was trained on. A run that does '
                    'not start from this checkpoint has other validation images.'
                )
                problems.append(DataIssue('', message))
            keys = pinned_keys
    is_selected = keys < options.share
    is_held_out = _apply_constraints(images, groups, keys, options.share, allow_empty)
    if moved_count := (is_held_out != is_selected).sum():
        message = (
            f'{moved_count:,} image(s) were moved between training and validation so that both '
            'have enough boxes; they may move back when images are added.'
        )
        problems.append(DataIssue('', message))
    return is_held_out, problems, is_single_group


def _report_shared_scene(is_in_scene: np.ndarray) -> DataIssue:
    return DataIssue(
        '',
        f'{is_in_scene.sum():,} of the {len(is_in_scene):,} labeled images show one scene, so it '
        'is in both training and validation (which gets the end of each long numbered series), and '
        'scores may be optimistic. Label another recording, or set data.val.',
    )


def _find_augmented_copies(paths: list[str]) -> np.ndarray:
    """Return (N, 2) index pairs that link the images which Roboflow derived from one original."""
    originals = [ROBOFLOW_SUFFIX.sub('', path) for path in paths]
    last_indices = {original: index for index, original in enumerate(originals)}
    return np.array([(index, last_indices[name]) for index, name in enumerate(originals)])


def _find_components(node_count: int, pairs: np.ndarray) -> np.ndarray:
    # Imported here, since prediction imports this module and SciPy would slow its start.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1]


def _find_recorded_groups(
    paths: list[str], digests: list[int], groups: np.ndarray, recorded: RecordedSplit
) -> tuple[np.ndarray, np.ndarray]:
    """Return disjoint masks of the images whose group was trained on, and was validated on."""
    keys = np.array([digests, compute_file_keys(paths)], np.int64)
    was_val = np.isin(keys, recorded.val_keys).any(0)
    # The record of a large unlabeled pool includes the validation images that the loader skipped.
    was_trained = np.isin(keys, recorded.training_keys).any(0) & ~was_val
    is_trained = np.isin(groups, groups[was_trained])
    return is_trained, np.isin(groups, groups[was_val]) & ~is_trained


def _find_representatives(
    images: ImageSet,
    digests: list[int],
    source_indices: np.ndarray,
    groups: np.ndarray,
    use_frame_numbers: bool,
) -> np.ndarray:
    """Return the index of each image's group representative.

    The order is: earliest source, shortest name apart from digits, largest area, lowest numbers in
    the name if `use_frame_numbers`, then a hash. So later sources, later frames, and copies with a
    longer name or a smaller area do not move a group. No rule on content alone can also be stable
    under earlier frames, since the two halves of a clip can each be on another side. The hash is
    independent of the hold-out key, since the minimum key would favor validation.
    """
    names = [os.path.basename(path) for path in images.paths]
    if use_frame_numbers:
        name_keys = [
            (len(''.join(text)), frame_numbers) for text, frame_numbers in map(parse_name, names)
        ]
    else:
        name_keys = [(len(re.sub('[0-9]', '', os.path.splitext(name)[0])), ()) for name in names]
    areas = images.sizes.prod(1, dtype=np.int64).tolist()
    hashes = [compute_digest(f'representative/{digest}'.encode()) for digest in digests]
    sort_keys = [
        (source, length, -area, frame_numbers, hash_value)
        for source, (length, frame_numbers), area, hash_value in zip(
            source_indices.tolist(), name_keys, areas, hashes
        )
    ]
    representatives: dict[int, int] = {}
    for index in sorted(range(len(names)), key=sort_keys.__getitem__):
        representatives.setdefault(groups[index], index)
    return np.array([representatives[group] for group in groups])


def _apply_constraints(
    images: ImageSet, groups: np.ndarray, keys: np.ndarray, share: float, allow_empty: bool
) -> np.ndarray:
    """Threshold `keys`, then move whole groups where training or validation could not work."""
    is_held_out = keys < share
    is_regular = ~(images.crowd | images.difficult)
    box_images, labels = images.box_images[is_regular], images.labels[is_regular]
    class_images = [box_images[labels == label] for label in np.unique(labels)]

    def move_to_training(indices: np.ndarray) -> None:
        is_held_out[groups == groups[indices[keys[indices].argmax()]]] = False

    for indices in class_images:
        if is_held_out[indices].all():
            move_to_training(indices)
    if allow_empty:
        return is_held_out
    while (~is_held_out).mean() < (1 - share) / 2:
        move_to_training(np.flatnonzero(is_held_out))
    if not is_held_out[box_images].any():
        candidates = np.unique(box_images)
        for index in candidates[np.argsort(keys[candidates], kind='stable')]:
            extended_mask = is_held_out | (groups == groups[index])
            if not any(extended_mask[indices].all() for indices in class_images):
                return extended_mask
    return is_held_out
