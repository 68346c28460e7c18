"""Problems found in a dataset, and the formatting of their messages."""

from collections.abc import Sequence
from typing import NamedTuple


class DataIssue(NamedTuple):
    """Input that was corrected or skipped, with the file that contains it."""

    file: str
    message: str

    def __str__(self) -> str:
        return f'{self.file}: {self.message}' if self.file else self.message


def format_truncated_list(items: Sequence[object], max_count: int = 3) -> str:
    """Format the first `max_count` items and the number of remaining ones."""
    suffix = f' and {len(items) - max_count:,} more' if len(items) > max_count else ''
    return ', '.join(map(str, items[:max_count])) + suffix


def format_count(count: int, singular: str, plural: str = '') -> str:
    return f'{count:,} {singular if count == 1 else plural or singular + "s"}'
