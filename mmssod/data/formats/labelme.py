"""labelme JSON, one file per image."""

import math
import re
from collections import defaultdict
from functools import partial

import msgspec

from mmssod.data.classes import is_background_name
from mmssod.data.files import read_head
from mmssod.data.formats.annotations import (
    Annotations,
    AnnotationSubset,
    ReaderOptions,
    parse_flag,
    parse_float,
)
from mmssod.data.formats.directory_cache import SourceTree
from mmssod.data.formats.geometry import get_polygon_bounds
from mmssod.data.formats.json_stream import read_json_file
from mmssod.data.formats.label_files import LabelFile, read_label_files
from mmssod.data.formats.subsets import infer_split
from mmssod.errors import UserError

_SIGNATURE = re.compile(
    rb'"image(Path|Data)"\s*:|"shape_type"\s*:|"shapes"\s*:\s*\[\s*\{\s*"label"'
)
_SHAPES_WITHOUT_AREA = ('point', 'points', 'line', 'linestrip')


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float | None, float | None]]
    shape_type: str | None = None
    group_id: int | str | None = None
    flags: dict[str, object] | None = None
    difficult: object = None


class _Document(msgspec.Struct, rename='camel'):
    shapes: list[_Shape] | None = None
    image_path: str | None = None
    image_width: object = None
    image_height: object = None


def is_labelme_file(path: str) -> bool:
    return bool(_SIGNATURE.search(read_head(path)))


def find_subsets(tree: SourceTree, options: ReaderOptions) -> list[AnnotationSubset]:
    subsets = []
    for directory, paths in tree.iter_files('.json'):
        is_labelme_by_path = {
            path: is_labelme_file(path) for path in tree.select_dataset_files(paths)
        }
        if any(is_labelme_by_path.values()):
            # A file with an image's stem is parsed regardless, so that corruption is an error.
            paths = [
                path for path in paths if is_labelme_by_path.get(path) or tree.has_image_for(path)
            ]
            name = tree.get_relative_path(directory)
            read = partial(read_label_files, _parse_file, paths, options)
            subsets.append(AnnotationSubset(name, infer_split(name), directory, read, 'directory'))
    return subsets


def read_file(path: str, options: ReaderOptions) -> Annotations:
    return read_label_files(_parse_file, [path], options)


def _parse_file(path: str) -> LabelFile | None:
    document = read_json_file(path, _Document, 'labelme', 'fix or remove it')
    if document.shapes is None:
        return None

    instances, skipped_shapes = defaultdict(list), []
    for index, shape in enumerate(document.shapes):
        name, shape_type = str(shape.label).strip(), shape.shape_type or 'polygon'
        if not name:
            raise UserError(f"{path}: shapes[{index}] has an empty 'label'; set one.")
        if shape_type in _SHAPES_WITHOUT_AREA:
            skipped_shapes.append(f"'{shape_type}'")
        elif name.startswith('_') and is_background_name(name):
            skipped_shapes.append(f"'{name}'")
        else:
            # The polygons of one occluded object share a label and a group_id.
            is_fragment = shape.group_id is not None and shape_type in ('polygon', 'mask')
            instances[name, f'group {shape.group_id}' if is_fragment else index].append(shape)

    values: list[float] = []
    for shapes in instances.values():
        coordinates = [value for shape in shapes for value in _get_coordinates(shape)]
        is_valid = coordinates and all(map(math.isfinite, coordinates))
        flags = {'difficult': shapes[0].difficult, **(shapes[0].flags or {})}
        values += get_polygon_bounds(coordinates) if is_valid else (0, 0, 0, 0)
        values += (
            parse_flag(flags['difficult']),
            parse_flag(flags.get('iscrowd') or flags.get('is_crowd')),
        )
    size = parse_float(document.image_width), parse_float(document.image_height)
    names = [name for name, _ in instances]
    return LabelFile(document.image_path or '', size, names, values, skipped_shapes)


def _get_coordinates(shape: _Shape) -> list[float]:
    """Return x, y, x, y, ... of points that have the same bounding box as `shape`."""
    coordinates = [parse_float(value) for point in shape.points for value in point]
    if shape.shape_type == 'circle' and len(coordinates) == 4:  # the center and a perimeter point
        x, y = coordinates[:2]
        radius = math.dist(coordinates[:2], coordinates[2:])
        return [x - radius, y - radius, x + radius, y + radius]
    return coordinates
