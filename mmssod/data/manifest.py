"""Content hashes of a predictions directory, which distinguish our output from later edits."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from mmssod.data.files import MANIFEST_NAME, PathLike, compute_file_digest


def write_manifest(directory: Path) -> None:
    """Record the hash of everything under `directory`, one JSON `[name, hash]` pair per line."""
    with (directory / MANIFEST_NAME).open('w', encoding='ascii') as manifest:
        for name in _iter_leaf_names(directory):
            manifest.write(json.dumps([name, compute_content_hash(directory / name)]) + '\n')


def read_manifest(directory: PathLike) -> dict[str, str]:
    """Return the recorded hashes by POSIX path relative to `directory`.

    The result is empty if the manifest is absent, malformed, or empty as version 0.1.0 wrote it.
    """
    try:
        with open(Path(directory, MANIFEST_NAME), 'rb') as manifest:
            return dict(map(json.loads, manifest))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def compute_content_hash(path: PathLike) -> str | None:
    """Return the SHA-256 of a file's content or a symlink's target path; None for anything else."""
    if os.path.islink(path):
        return 'symlink:' + hashlib.sha256(os.fsencode(os.readlink(path))).hexdigest()
    return compute_file_digest(path) if os.path.isfile(path) else None


def find_first_change(directory: Path) -> str | None:
    """Describe one difference between `directory` and its manifest.

    Returns:
        None if they match or the directory is empty, so that replacing it loses nothing.
    """
    expected_hashes, is_empty = read_manifest(directory), True
    for name in _iter_leaf_names(directory):
        is_empty = False
        if name not in expected_hashes:
            return f'{name} is not in a predictions manifest'
        if compute_content_hash(directory / name) != expected_hashes.pop(name):
            return f'{name} was modified'
    # Deleting a label file is a correction too.
    return None if is_empty else next((f'{name} was deleted' for name in expected_hashes), None)


def _iter_leaf_names(directory: PathLike, prefix: str = '') -> Iterator[str]:
    """Yield the relative paths of files, symlinks and empty subdirectories, except the manifest."""
    is_empty = True
    with os.scandir(directory) as entries:
        for entry in entries:
            is_empty, name = False, prefix + entry.name
            if entry.is_dir(follow_symlinks=False):
                yield from _iter_leaf_names(entry.path, f'{name}/')
            elif name != MANIFEST_NAME:
                yield name
    if is_empty and prefix:
        yield prefix
