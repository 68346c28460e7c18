"""Resolving a run's stored `data.root` after the run and its data were moved or copied together."""

import json
import os
from collections.abc import Iterable, MutableMapping
from pathlib import Path
from typing import Any

from mmssod.utils.fileio import write_json

FILE_NAME = 'data_root.json'
MAX_SAMPLE_COUNT = 16


def record_data_root(run_directory: Path, root: str | Path, data_files: Iterable[str]) -> None:
    """Store `root` relative to `run_directory`, with the sizes of a sample of its `data_files`.

    Entries of earlier starts are kept, since their checkpoints may store another `root`.
    """
    prefix = os.path.join(os.path.abspath(root), '')
    paths = [path for path in data_files if path.startswith(prefix)]
    sampled_paths = filter(os.path.isfile, paths[:: len(paths) // MAX_SAMPLE_COUNT + 1])
    entry = {
        'relative_path': os.path.relpath(root, run_directory),
        'file_sizes': {path.removeprefix(prefix): os.path.getsize(path) for path in sampled_paths},
    }
    write_json(run_directory / FILE_NAME, {**_read_entries(run_directory), str(root): entry})


def resolve_data_root(section: MutableMapping[str, Any], run_directory: Path) -> None:
    """Set `root` in a run's stored `data` section to its location relative to `run_directory`.

    `root` is unchanged unless that location has one of the sampled files, so a run or checkpoint
    that was moved without its data still refers to the original.
    """
    stored_root = str(section.get('root') or '.')
    if entry := _read_entries(run_directory).get(stored_root):
        root = Path(os.path.abspath(run_directory / entry['relative_path']))
        if str(root) != os.path.abspath(stored_root) and any(
            os.path.isfile(root / name) and os.path.getsize(root / name) == size
            for name, size in entry['file_sizes'].items()
        ):
            section['root'] = str(root)


def _read_entries(run_directory: Path) -> dict[str, Any]:
    """Return the entries by stored `data.root`; none if the file is missing or unreadable."""
    try:
        return json.loads((run_directory / FILE_NAME).read_bytes())
    except (OSError, ValueError):
        return {}
