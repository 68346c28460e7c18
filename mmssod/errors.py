"""Exceptions that commands report as a message, without a traceback."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class UserError(ValueError):
    """Invalid input or configuration. The message names the cause and the remedy."""


class Interrupted(Exception):
    """Graceful shutdown after a signal. `status` is the exit status that identifies the signal."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@contextmanager
def attach_filename(path: str | os.PathLike[str]) -> Iterator[None]:
    """Name `path` in out-of-space errors, which `write` and `close` raise without a filename."""
    try:
        yield
    except OSError as error:
        # A cause means that an inner block, for another output, has already named its path.
        if error.errno not in _NO_SPACE_ERRNOS or error.__cause__:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def format_error(error: Exception) -> str:
    """Return the message that a command prints for `error`."""
    if isinstance(error, OSError) and error.errno in _NO_SPACE_ERRNOS and error.filename:
        return (
            f'Cannot write {error.filename} ({error.strerror}): free disk space, or choose '
            'another output path.'
        )
    return str(error)
