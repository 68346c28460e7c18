"""Directory traversal and size-limited file reading."""

import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import BinaryIO

from tqdm import tqdm

from mmssod.errors import UserError

PathLike = str | os.PathLike[str]

# Larger input is rejected before it costs time or memory.
MAX_DATASET_FILE_BYTES = 8 * 2**30  # one file for a whole dataset: COCO, CVAT, a list of images
MAX_SMALL_FILE_BYTES = 16 * 2**20  # one image's VOC or YOLO file; class names; data.yaml
MAX_NESTING = 256  # depth of JSON, XML and directories; equal to libxml2's own limit

# Metadata directories of archivers and file servers, which shadow the user's files.
_SYSTEM_DIRECTORIES = {
    '__MACOSX',
    '@eaDir',
    '$RECYCLE.BIN',
    'System Volume Information',
    'lost+found',
}
MANIFEST_NAME = '.mmssod-predictions'  # the manifest of a predictions directory
HEAD_BYTES = 2**16
_SLOW_FILE_SECONDS = 2e-4
_OPEN_FLAGS = os.O_RDONLY | getattr(os, 'O_BINARY', 0)


def walk_directory(root: str, skip_predictions: bool = True) -> Iterator[tuple[str, list[str]]]:
    """Yield each directory under `root` with its sorted file names, excluding hidden files.

    Symlinks are followed, and a directory reached twice is yielded once. With `skip_predictions`,
    subdirectories written by `mmssod predict` are skipped: their images duplicate its inputs.
    """
    visited, pending = set(), [(root, 0)]
    while pending:
        directory, depth = pending.pop()
        if depth > MAX_NESTING:
            raise UserError(f'{root} nests directories more than {MAX_NESTING} deep; flatten it.')
        file_stat = os.stat(directory)
        if skip_predictions and depth and os.path.exists(os.path.join(directory, MANIFEST_NAME)):
            continue
        if (file_stat.st_dev, file_stat.st_ino) in visited:
            continue
        visited.add((file_stat.st_dev, file_stat.st_ino))
        files, subdirectories = [], []
        with os.scandir(directory) as entries:
            for entry in entries:
                if entry.name[0] == '.' or entry.name in _SYSTEM_DIRECTORIES:
                    continue
                if not entry.is_symlink():
                    if entry.is_file():
                        files.append(entry.name)
                    elif entry.is_dir():
                        subdirectories.append(entry.path)
                elif not os.path.isdir(entry.path):
                    files.append(entry.name)  # including a broken symlink, so that it is reported
                elif not is_within(root, entry.path):  # a link to an ancestor would add siblings
                    subdirectories.append(entry.path)
        files.sort()
        yield directory, files
        pending += [(path, depth + 1) for path in sorted(subdirectories, reverse=True)]


def list_file_names(directory: str) -> list[str]:
    """Return the sorted, non-hidden file names in `directory`; empty if it is not readable."""
    return (
        next(walk_directory(directory))[1]
        if os.path.isdir(directory) and os.access(directory, os.R_OK)
        else []
    )


def is_within(path: PathLike, directory: PathLike) -> bool:
    """Return whether `path` is `directory` or lies under it, after resolving symlinks."""
    path_prefix, directory_prefix = (
        os.path.join(os.path.realpath(item), '') for item in (path, directory)
    )
    return path_prefix.startswith(directory_prefix)


def map_files[T](
    function: Callable[[str], T], paths: Sequence[str], description: str
) -> Iterator[T]:
    """Yield `function(path)` for each path in order, with a progress bar labeled `description`.

    Threads help only with I/O-bound reads, so each batch's wait time selects the mode of the next.
    """
    start, batch_size, use_threads = 0, 64, False
    progress = tqdm(
        desc=description, total=len(paths), unit=' files', delay=2, leave=False, disable=None
    )
    with progress, ThreadPoolExecutor(16) as pool:
        while batch := paths[start : start + batch_size]:
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            if not use_threads:
                _prefetch_files(batch)
            results = list(pool.map(function, batch) if use_threads else map(function, batch))
            wait_seconds = time.perf_counter() - wall_start - (time.process_time() - cpu_start)
            # After a threaded batch, a short sequential one measures the I/O wait again.
            use_threads = not use_threads and wait_seconds > _SLOW_FILE_SECONDS * len(batch)
            start, batch_size = start + batch_size, 4096 if use_threads else 64
            progress.update(len(batch))
            yield from results


def _prefetch_files(paths: Sequence[str]) -> None:
    """Prefetch each file's first pages, which halves the I/O wait on a cold local disk."""
    if sys.platform == 'linux':
        for path in paths:
            with suppress(OSError, ValueError):  # the file's reader reports the error
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                try:
                    os.posix_fadvise(descriptor, 0, 8192, os.POSIX_FADV_WILLNEED)
                finally:
                    os.close(descriptor)


def open_limited(path: PathLike, limit: int = MAX_DATASET_FILE_BYTES) -> BinaryIO:
    """Open an annotation file, unless it is larger than `limit` bytes."""
    if os.path.getsize(path) > limit:
        raise _create_size_error(path, limit)
    return open(path, 'rb')


def read_small_file(path: PathLike) -> bytes:
    """Return the content of a per-image label file or a class list."""
    descriptor = os.open(path, _OPEN_FLAGS)  # half the cost of `open`, per file
    try:
        size = os.fstat(descriptor).st_size
        if size > MAX_SMALL_FILE_BYTES:
            raise _create_size_error(path, MAX_SMALL_FILE_BYTES)
        return os.read(descriptor, size)
    finally:
        os.close(descriptor)


def read_head(path: PathLike) -> bytes:
    """Return the first `HEAD_BYTES` of a file, for format detection."""
    with open(path, 'rb') as file:
        return file.read(HEAD_BYTES)


def compute_file_digest(path: PathLike) -> str:
    """Return the hexadecimal SHA-256 of a file's content."""
    with open(path, 'rb') as file:
        return hashlib.file_digest(file, 'sha256').hexdigest()


def _create_size_error(path: PathLike, limit: int) -> UserError:
    return UserError(
        f'{path} exceeds the limit of {limit // 2**20:,} MiB for this file type; split it.'
    )
