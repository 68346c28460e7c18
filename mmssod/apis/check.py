"""Statistics and problems of annotation datasets, or of a config's data."""

import sys
from collections.abc import Sequence
from typing import Any

from mmssod.data.formats import ParseResult, read_annotation_dataset
from mmssod.data.labeled_sources import merge_sources
from mmssod.data.statistics import compute_statistics
from mmssod.errors import UserError


def check_data(
    paths: Sequence[str], data_root: str | None = None, **reader_options: Any
) -> dict[str, Any]:
    """Read the data and return the result of `compute_statistics`.

    Args:
        paths: annotation files and directories, or one config (`.py`).
        data_root: overrides a config's `data.root`.
        reader_options: options of `read_annotation_dataset`, for annotation paths.
    """
    if not any(path.endswith('.py') for path in paths):
        if data_root:
            raise UserError('--data-root is for a config; for annotation paths, use --images.')
        datasets = [read_annotation_dataset(path, **reader_options) for path in paths]
        parts, _ = merge_sources(datasets, paths)
        return compute_statistics({'labeled': parts.pop('train'), **parts})
    if len(paths) > 1:
        raise UserError(f'A config must be the only PATH, but {len(paths)} paths were given.')
    for name in filter(reader_options.get, reader_options):
        raise UserError(
            f'--{name.replace("_", "-")} is for annotation paths; in a config, set '
            f'data.labeled.{name}.'
        )

    # Imported here so that checking annotation paths does not import mmengine.
    from mmssod.config.load import load_config
    from mmssod.data.load import load_data

    data = load_data(load_config(paths[0], data_root=data_root).data)
    if data.val_index is not None:
        print(
            'The unlabeled images are too many to compare with the validation images here: '
            'training skips duplicates as it loads them.',
            file=sys.stderr,
        )
    parts = {
        part: ParseResult(images, data.dropped if part == 'labeled' else 0, [], range(len(images)))
        for part, images in dict(
            labeled=data.labeled, val=data.val, unlabeled=data.unlabeled
        ).items()
    }
    return compute_statistics(parts, data.problems)
