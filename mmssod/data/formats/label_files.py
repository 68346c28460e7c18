"""Per-image annotations, and reading formats with one label file per image: VOC and labelme."""

import os
import re
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import NamedTuple, cast

import numpy as np

from mmssod.data.files import map_files
from mmssod.data.formats.annotations import Annotations, ReaderOptions
from mmssod.data.formats.directory_cache import get_image_stem, resolve_child
from mmssod.data.formats.image_finder import ImageFinder
from mmssod.data.problems import DataIssue
from mmssod.errors import UserError
from mmssod.utils.containers import group_by_key

_NESTED_DIRECTORY = re.compile(
    r'(.*[\\/](?:annotations?|labels?|xmls?|jsons?))[\\/](.+)', re.IGNORECASE
)


class LabelFile(NamedTuple):
    """One image's annotations: a label file, or an entry of a CVAT or Label Studio file."""

    image_name: str
    size: tuple[float, float]
    class_names: list[str]
    values: list[float]  # x1, y1, x2, y2, difficult and crowd of each object
    skipped_shapes: Sequence[str] = ()


def iter_parsed_files[T](parse: Callable[[str], T], paths: list[str]) -> Iterator[tuple[str, T]]:
    """Yield each valid path with `parse(path)`, then raise all errors as one `UserError`."""

    def try_parse(path: str) -> T | UserError:
        try:
            return parse(path)
        except UserError as error:
            return error

    errors = []
    for result, path in zip(map_files(try_parse, paths, 'Reading annotations'), paths):
        if isinstance(result, UserError):
            errors.append(result)
        else:
            yield path, result
    if errors:
        suffix = [f'... and {len(errors) - 10:,} more files.'] if len(errors) > 10 else []
        raise UserError('\n'.join([*map(str, errors[:10]), *suffix]))


def read_label_files(
    parse: Callable[[str], LabelFile | None], paths: list[str], options: ReaderOptions
) -> Annotations:
    """Read `paths` with `parse`, which returns None for a file in another format."""
    entries = (entry for entry in iter_parsed_files(parse, paths) if entry[1] is not None)
    annotations = collect_annotations(cast(Iterator[tuple[str, LabelFile]], entries))
    return replace(annotations, paths=_find_images(annotations.sources, annotations.paths, options))


def collect_annotations(
    entries: Iterable[tuple[str, LabelFile]], classes: Sequence[str] | None = None
) -> Annotations:
    """Concatenate `entries`, with the unresolved image names as `paths`.

    Args:
        entries: Each image's annotation file and annotations.
        classes: The declared classes; by default the names that occur, sorted.
    """
    sources, image_names, sizes, box_counts, problems = [], [], [], [], []
    class_names, values = list[str](), array('d')
    for path, entry in entries:
        sources.append(path)
        image_names.append(entry.image_name)
        sizes.append(entry.size)
        box_counts.append(len(entry.class_names))
        class_names += map(sys.intern, entry.class_names)
        values.fromlist(entry.values)
        if entry.skipped_shapes:
            problems += report_skipped_shapes(path, Counter(entry.skipped_shapes))
    classes = sorted(set(class_names)) if classes is None else classes
    label_by_name = {name: label for label, name in enumerate(classes)}
    table = np.array(values).reshape(-1, 6)
    return Annotations(
        paths=image_names,
        sources=sources,
        sizes=sizes,
        classes=classes,
        box_images=np.repeat(np.arange(len(sources)), box_counts),
        boxes=table[:, :4],
        labels=[label_by_name[name] for name in class_names],
        difficult=table[:, 4],
        crowd=table[:, 5],
        problems=problems,
    )


def report_skipped_shapes(path: str, counts: Counter[str]) -> list[DataIssue]:
    return [
        DataIssue(path, f'{count:,} {shape} skipped: only shapes that enclose an object are read')
        for shape, count in counts.items()
    ]


def create_image_finder(label_directory: str, options: ReaderOptions) -> ImageFinder:
    """Return a finder for one label directory. `Annotations/a/b` maps to `JPEGImages/a/b`."""
    match = _NESTED_DIRECTORY.match(label_directory)
    if match and not options.directory_cache.get_listing(label_directory).image_names:
        for root in ImageFinder(match[1], options).roots:
            parallel_directory = resolve_child(root, match[2])
            if parallel_directory and parallel_directory != label_directory:
                return ImageFinder(label_directory, replace(options, images=parallel_directory))
    relative_path = os.path.relpath(label_directory, options.source_directory or label_directory)
    return ImageFinder(label_directory, options, [relative_path] if options.images else [])


def _find_images(
    sources: Sequence[str], image_names: list[str], options: ReaderOptions
) -> list[str]:
    """Return each label file's image: by stem first, since a rename invalidates `image_names`."""
    rows_by_directory = group_by_key(
        (source.rpartition(os.sep)[0], row) for row, source in enumerate(sources)
    )
    paths = [''] * len(sources)
    for directory, rows in rows_by_directory.items():
        names = [
            get_image_stem(sources[row][len(directory) + 1 :].rpartition('.')[0])
            + image_names[row][len(get_image_stem(image_names[row])) :]
            for row in rows
        ]
        finder = create_image_finder(directory, options)
        matches = finder.find(names)
        missing_indices = [index for index, path in enumerate(matches) if path in finder.missing]
        assigned_paths = set(matches)
        declared_names = [
            PureWindowsPath(image_names[rows[index]]).name for index in missing_indices
        ]
        for index, path in zip(missing_indices, finder.find(declared_names, reuse_rule=True)):
            if path not in assigned_paths and path not in finder.missing:
                matches[index] = path
                assigned_paths.add(path)
        for row, path in zip(rows, matches):
            paths[row] = path
    source_by_image: dict[str, str] = {}
    for path, source in zip(paths, sources):
        if source_by_image.setdefault(path, source) != source:
            raise UserError(f'{source_by_image[path]} and {source} both describe {path}; keep one.')
    return paths
