"""Unreadable images: an error before training if labeled, and skipped if unlabeled."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mmengine.dist import all_gather_object, get_dist_info

from mmssod.data.images import find_unreadable_images
from mmssod.data.load import LoadedData
from mmssod.errors import UserError

if TYPE_CHECKING:
    from mmssod.engine.runner.runner import SemiRunner

MAX_SKIPPED_FRACTION = 0.2
MIN_SKIPPED_FILES = 20  # In a large set, fewer files can exceed the fraction by chance.
FAILURE_WINDOW_SIZE = 5000  # Recent images in the fraction, so that a late outage is detected.


def require_readable_images(data: LoadedData) -> None:
    """Raise `UserError` if a labeled or validation image is unreadable. Sharded over the ranks."""
    rank, world_size = get_dist_info()
    for subset, images in (('labeled', data.labeled), ('validation', data.val)):
        shard_errors = find_unreadable_images(images.select(range(rank, len(images), world_size)))
        if errors := sorted(error for part in all_gather_object(shard_errors) for error in part):
            examples = '; '.join(f'{path}: {reason}' for path, reason in errors[:3])
            raise UserError(
                f'{len(errors)} of {len(images)} {subset} images cannot be read ({examples}): '
                'restore them, correct the path, or remove them from the annotations.'
            )


class SkippedImages:
    """Reports each skipped unlabeled image once per run, on whichever rank it was skipped."""

    def __init__(self, runner: 'SemiRunner') -> None:
        self.runner = runner
        self._reported_paths = {
            record.get('image') for record in runner.run_directory.read_history('warning')
        }
        self._skipped_paths: set[str] = set()
        self._pending_failures: list[tuple[str, str]] = []
        self._failure_count = self._success_count = 0.0

    def record_batch(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        if 'error' in batch:
            raise UserError(batch['error'])
        self._pending_failures += batch['skipped']
        self._success_count += len(batch['unlabeled']) * self.runner.world_size
        if self._success_count > FAILURE_WINDOW_SIZE:
            self._failure_count, self._success_count = (
                self._failure_count / 2,
                self._success_count / 2,
            )
        return batch

    def synchronize(self) -> None:
        """All ranks call this after a step in which any of them skipped an image."""
        skipped = [entry for part in all_gather_object(self._pending_failures) for entry in part]
        self._pending_failures = []
        for path, reason in skipped:
            self._skipped_paths.add(path)
            if path not in self._reported_paths:
                self._reported_paths.add(path)
                self.runner.warn(f'The unlabeled image {path} is skipped: {reason}.', image=path)
        self._failure_count += len(skipped)
        fraction = self._failure_count / (self._failure_count + self._success_count)
        min_file_count = min(
            MIN_SKIPPED_FILES, MAX_SKIPPED_FRACTION * len(self.runner.data.unlabeled)
        )
        if len(self._skipped_paths) > min_file_count and fraction > MAX_SKIPPED_FRACTION:
            raise UserError(
                f'{fraction:.0%} of the recent unlabeled images could not be used (the log lists '
                'them): check data.unlabeled, then continue with --resume.'
            )
