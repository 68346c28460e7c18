"""Label Studio's JSON and JSON-MIN exports. Predictions and drafts are not annotations."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

from mmssod.data.files import read_head
from mmssod.data.formats.annotations import Annotations, AnnotationSubset, ReaderOptions
from mmssod.data.formats.directory_cache import SourceTree
from mmssod.data.formats.geometry import Box, get_polygon_bounds, get_rotated_bounds
from mmssod.data.formats.image_finder import create_file_finder
from mmssod.data.formats.json_stream import read_json_file
from mmssod.data.formats.label_files import LabelFile, collect_annotations, report_skipped_shapes
from mmssod.data.formats.subsets import infer_split
from mmssod.data.images import is_image_name
from mmssod.data.problems import DataIssue, format_truncated_list
from mmssod.errors import UserError

JsonObject = dict[str, Any]

_SIGNATURE = re.compile(
    rb'"(from_name|was_cancelled|rectanglelabels|polygonlabels|ellipselabels)"\s*:'
    rb'|"(annotations|completions)"\s*:\s*\[\s*\{[^\[\]]{0,999}"result"\s*:'
    rb'|"drafts"\s*:\s*\['
)
_UPLOAD_PREFIX = re.compile(r'(?<![^/])[0-9a-f]{8}-(?=[^/]+$)')
_URL_QUERY = re.compile(r'\?(?!d=).*')


def is_label_studio_file(path: str) -> bool:
    return bool(_SIGNATURE.search(read_head(path)))


def find_subsets(tree: SourceTree, options: ReaderOptions) -> list[AnnotationSubset]:
    return [
        AnnotationSubset(
            name, infer_split(name), directory, partial(read_file, path, options), files=[path]
        )
        for directory, paths in tree.iter_files('.json')
        for path in filter(is_label_studio_file, tree.select_dataset_files(paths))
        for name in [tree.get_relative_path(path)]
    ]


def read_file(path: str, options: ReaderOptions) -> Annotations:
    tasks = read_json_file(path, list[JsonObject] | JsonObject, 'Label Studio', 'export it again')

    entries: dict[str, LabelFile] = {}
    images_by_message, skipped_shapes = defaultdict(list), Counter[str]()
    for index, task in enumerate(tasks if isinstance(tasks, list) else [tasks]):
        try:
            name = _get_image_name(task)
            candidates = _get_annotation_results(task)
            regions = _merge_regions(candidates[-1]) if candidates else []
            if not candidates:
                message = 'tasks not used, having only predictions, drafts or cancelled annotations'
                images_by_message[message].append(name)
            elif any('rle' in region for region in regions):
                images_by_message['tasks not used, having brush masks'].append(name)
            else:
                if len(candidates) > 1 or name in entries:
                    message = 'annotated more than once; the ground truth or the latest is used'
                    images_by_message[message].append(name)
                entries[name] = _parse_regions(name, regions, skipped_shapes)
        except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise UserError(
                f'{path}: the task at index {index} is invalid ({type(error).__name__}: {error}); '
                'fix or remove it.'
            ) from None

    problems = [
        DataIssue(path, f'{text}: {format_truncated_list(names)}')
        for text, names in images_by_message.items()
    ]
    return replace(
        collect_annotations((path, entry) for entry in entries.values()),
        paths=_find_images(list(entries), path, options),
        normalized=True,
        exif='applied',  # by the browser
        problems=problems + report_skipped_shapes(path, skipped_shapes),
    )


def _get_image_name(task: JsonObject) -> str:
    data = task.get('data', task)
    values = [data.get('image'), *data.values()]
    names = [_URL_QUERY.sub('', value) for value in values if isinstance(value, str)]
    if name := next(filter(is_image_name, names), data.get('image')):
        return str(name)
    raise ValueError("'data' has no image path")


def _get_annotation_results(task: JsonObject) -> list[list[JsonObject]]:
    """Return the results of each submitted annotation, in ascending order of precedence."""
    if 'data' not in task:  # JSON-MIN has one list of regions for each control tag
        regions = [item for value in task.values() if isinstance(value, list) for item in value]
        results = [dict(value=region) for region in regions if isinstance(region, dict)]
        return [results] if results or task.get('annotation_id') else []
    annotations = task.get('annotations') or task.get('completions') or []
    submitted_annotations = [
        annotation for annotation in annotations if not annotation.get('was_cancelled')
    ]
    submitted_annotations.sort(
        key=lambda item: (bool(item.get('ground_truth')), item.get('updated_at') or '')
    )
    return [annotation.get('result') or [] for annotation in submitted_annotations]


def _merge_regions(results: list[JsonObject]) -> list[JsonObject]:
    """Merge the results that share a region id, such as a <Rectangle> and its <Labels>."""
    regions: dict[object, JsonObject] = {}
    for index, result in enumerate(results):
        value = result.get('value') or {}
        geometry = [value.get(key) for key in ('x', 'y', 'width', 'height', 'points')]
        region = regions.setdefault((result.get('id', index), repr(geometry)), {})
        for key, item in (result | value).items():
            region.setdefault(key, item)
    return list(regions.values())


def _parse_regions(
    image_name: str, regions: list[JsonObject], skipped_shapes: Counter[str]
) -> LabelFile:
    entry = LabelFile(image_name, (0, 0), [], [])
    for region in regions:
        if not ({'height', 'radiusX', 'points'} & region.keys()):
            skipped_shapes[f"'{region.get('type', 'keypoint')}'"] += 1
            continue
        names = [name for key in region if key.endswith('labels') for name in region[key]]
        # A shape tag without labels has one class: the tag's name.
        if not names and region.get('type') in ('rectangle', 'polygon', 'ellipse'):
            names = [region['from_name']]
        if not names:
            skipped_shapes['unlabeled region'] += 1
        for name in names:
            entry.class_names.append(str(name).strip())
            entry.values.extend((*_get_normalized_box(region), False, False))
    return entry


def _parse_coordinate(value: Any) -> float:
    """Return NaN for null, so that the box is dropped and reported."""
    return math.nan if value is None else float(value)


def _get_normalized_box(region: JsonObject) -> Box:
    """Convert a region in percent to its bounding box in fractions of the image size."""
    if 'points' in region:
        return get_polygon_bounds(
            [_parse_coordinate(item) / 100 for xy in region['points'] for item in xy]
        )
    degrees = float(region.get('rotation') or 0)
    # Rotation is in pixel space, so x is scaled by the aspect ratio while it is applied.
    aspect_ratio = (
        float(region['original_width']) / float(region['original_height']) if degrees else 1
    )
    x, y = _parse_coordinate(region['x']) * aspect_ratio, _parse_coordinate(region['y'])
    if is_ellipse := 'radiusX' in region:  # x, y is the center
        rx, ry = (
            _parse_coordinate(region['radiusX']) * aspect_ratio,
            _parse_coordinate(region['radiusY']),
        )
    else:  # x, y is the top-left corner, about which the rectangle is rotated clockwise
        rx, ry = (
            _parse_coordinate(region['width']) * aspect_ratio / 2,
            _parse_coordinate(region['height']) / 2,
        )
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        x, y = x + rx * cos - ry * sin, y + rx * sin + ry * cos
    x1, y1, x2, y2 = get_rotated_bounds((x - rx, y - ry, x + rx, y + ry), degrees, is_ellipse)
    return x1 / aspect_ratio / 100, y1 / 100, x2 / aspect_ratio / 100, y2 / 100


def _find_images(names: list[str], path: str, options: ReaderOptions) -> list[str]:
    """Find each image by its uploaded name ('1a2b3c4d-a.jpg') or its original name ('a.jpg')."""
    finder = create_file_finder(path, options)
    names = [
        _UPLOAD_PREFIX.sub('', name) if match in finder.missing else name
        for name, match in zip(names, finder.find(names))
    ]
    paths = finder.find_distinct(names, path)
    if duplicate_paths := [item for item, count in Counter(paths).items() if count > 1]:
        raise UserError(
            f'Several uploads in {path} resolve to {format_truncated_list(duplicate_paths)}; set '
            'images (--images) to '
            "Label Studio's upload directory, in which their names differ."
        )
    return paths
