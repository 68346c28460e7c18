"""Building and verifying a `data` section from annotation and image paths."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmssod.data.classes import find_unmatched_classes
from mmssod.data.formats import read_annotation_dataset, read_labeled
from mmssod.data.hold_out import RecordedSplit
from mmssod.data.images import find_unreadable_images
from mmssod.data.labeled_sources import merge_sources
from mmssod.data.load import LoadedData, load_data
from mmssod.errors import UserError
from mmssod.utils.containers import drop_none_values

Source = Mapping[str, Any]  # `path`, and the readers' options
PATH_KEYS = ('path', 'images')


def build_data_section(
    labeled: Sequence[Source],
    unlabeled: Sequence[str],
    val: Sequence[Source],
    config_directory: Path,
) -> tuple[dict[str, Any], bool]:
    """Build a `data` section whose paths are relative to an absolute `root`.

    Returns:
        The section, and whether its root belongs to the project, and so moves with the config.
        A path belongs to the project if it is relative, or inside the config's directory or the
        working directory. If only some do, the others stay absolute.
    """
    unlabeled_sources = [dict(path=path) for path in unlabeled]
    paths = [
        source[key]
        for source in (*labeled, *unlabeled_sources, *val)
        for key in PATH_KEYS
        if source.get(key)
    ]
    project_paths = [path for path in paths if is_in_project(path, config_directory)]
    paths_under_root = project_paths or paths
    root = os.path.commonpath([os.path.dirname(_make_absolute(path)) for path in paths_under_root])
    if project_paths and Path(_make_absolute(config_directory)).parent.is_relative_to(root):
        # `--labeled .` must not put the project directory's own name into the config.
        root = os.path.commonpath(
            [_make_absolute(config_directory), *map(_make_absolute, project_paths)]
        )

    def build_entry(source: Source) -> dict[str, Any]:
        entry = drop_none_values(source)
        for key in entry.keys() & PATH_KEYS:
            is_under_root = entry[key] in paths_under_root and (project_paths or root != os.sep)
            path = _make_absolute(entry[key])
            entry[key] = _make_relative(path, root) if is_under_root else path
        return entry

    def build_entries(sources: Sequence[Source]) -> Any:
        return build_entry(sources[0]) if len(sources) == 1 else list(map(build_entry, sources))

    section = dict(
        root=root, classes=_collect_classes(labeled, val), labeled=build_entries(labeled)
    )
    if unlabeled_sources:
        section['unlabeled'] = {
            f'photos{index + 1 if index else ""}': build_entry(source)
            for index, source in enumerate(unlabeled_sources)
        }
    if val:
        section['val'] = build_entries(val)
    return section, bool(project_paths)


def is_in_project(path: str, config_directory: Path) -> bool:
    """Return whether `path` is relative, or in the config's or the working directory."""
    directories = {_make_absolute(config_directory), os.getcwd()} - {os.sep}
    expanded_path = Path(os.path.expanduser(path))
    return not expanded_path.is_absolute() or any(map(expanded_path.is_relative_to, directories))


def _make_absolute(path: str | Path) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _make_relative(path: str, root: str) -> str:
    path = os.path.relpath(path, root)
    return os.path.join('.', path) if path.startswith('~') else path


def _collect_classes(labeled: Sequence[Source], val: Sequence[Source]) -> tuple[str, ...]:
    """Return the training parts' classes, then any others that have validation boxes."""
    splits = ('train',) if val else ('train', 'val')
    sources = [read_annotation_dataset(**source, splits=splits) for source in labeled]
    names = [source['path'] for source in labeled]
    classes = merge_sources(sources, names)[0]['train'].images.classes
    if not classes:
        raise UserError(
            f'{", ".join(names)} contains no box: label some objects and export it again.'
        )
    parse_results = [source['val'] for source in sources if 'val' in source]
    parse_results += [
        read_annotation_dataset(**source, splits=('val',)).get('val') or read_labeled(**source)
        for source in val
    ]
    for parse_result in parse_results:
        classes = (*classes, *find_unmatched_classes(parse_result.images, classes))
    return classes


def load_verified_data(
    section: Mapping[str, Any], recorded: RecordedSplit | None = None
) -> LoadedData:
    """Load a `data` section, raising `UserError` if an annotated image cannot be read."""
    data = load_data(section, recorded=recorded)
    if unreadable := find_unreadable_images(data.labeled) + find_unreadable_images(data.val):
        raise UserError(
            f'{len(unreadable):,} of the annotated images cannot be read '
            f'({": ".join(unreadable[0])}): restore them, remove their annotations, or set their '
            'directory with --images.'
        )
    return data
