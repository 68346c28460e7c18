"""COCO JSON, as COCO, CVAT, Label Studio, Roboflow, MediaPipe and FiftyOne write it."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from msgspec import Raw, Struct, json

from mmssod.data.files import HEAD_BYTES, read_head
from mmssod.data.formats.annotations import (
    Annotations,
    AnnotationSubset,
    ReaderOptions,
    parse_flag,
    parse_float,
)
from mmssod.data.formats.directory_cache import SourceTree
from mmssod.data.formats.geometry import get_polygon_bounds, get_rotated_bounds
from mmssod.data.formats.image_finder import create_file_finder
from mmssod.data.formats.json_stream import read_lists
from mmssod.data.formats.label_studio import is_label_studio_file
from mmssod.data.formats.subsets import infer_split
from mmssod.data.problems import DataIssue, format_count, format_truncated_list
from mmssod.errors import UserError
from mmssod.utils.containers import group_by_key

Id = int | float | str
OptionalNumber = float | str | None
Flag = bool | int | float | str | None

_LIST_KEY = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[')
_STANDARD_FILE_NAME = re.compile(r'[\\/]instances_[^\\/]*$|\.coco\.json$')
_LABEL_STUDIO_INFO = re.compile(rb'"contributor"\s*:\s*"Label Studio"')
_OTHER_TASK_PREFIXES = (
    'captions_',
    'person_keypoints_',
    'image_info_',
    'panoptic_',
    'stuff_',
    'labels_',
)


class Image(Struct, gc=False):
    id: Id | None = None
    file_name: str = ''
    coco_url: str | None = None  # LVIS has no file names
    width: OptionalNumber = None
    height: OptionalNumber = None


class Category(Struct):
    id: Id
    name: str | int
    supercategory: str | int | None = None


class Annotation(Struct, gc=False):
    image_id: Id | None
    category_id: Id | None
    bbox: list[float | None] | None = None
    segmentation: Raw = Raw(b'null')  # decoded only where there is no box
    area: OptionalNumber = None
    iscrowd: Flag = None
    ignore: Flag = None
    difficult: Flag = None
    attributes: Raw = Raw(b'null')


def find_subsets(tree: SourceTree, options: ReaderOptions) -> list[AnnotationSubset]:
    subsets = []
    for directory, paths in tree.iter_files('.json'):
        paths = list(filter(_is_coco_file, tree.select_dataset_files(paths)))
        detection_paths = [
            path for path in paths if not os.path.basename(path).startswith(_OTHER_TASK_PREFIXES)
        ]
        for path in detection_paths or paths:
            name, read_subset = tree.get_relative_path(path), partial(read_file, path, options)
            subsets.append(
                AnnotationSubset(name, infer_split(name), directory, read_subset, files=[path])
            )
    return subsets


def _is_coco_file(path: str) -> bool:
    if _STANDARD_FILE_NAME.search(path):  # even if it is corrupt, so that reading it raises
        return True
    head = read_head(path)
    keys = set(_LIST_KEY.findall(head.replace(b'\0', b'').lower()))
    if len(head) < HEAD_BYTES:  # not Label Studio's notes.json, and not a list of images
        keys &= {b'annotations'}
    return bool(keys) and b'[' not in head.partition(b'{')[0] and not is_label_studio_file(path)


def _is_from_label_studio(path: str) -> bool:
    """Search for `info.contributor`, which is at the start or the end of the file."""
    with open(path, 'rb') as file:
        head = file.read(HEAD_BYTES)
        file.seek(max(0, os.path.getsize(path) - HEAD_BYTES))
        return bool(_LABEL_STUDIO_INFO.search(head + file.read()))


def iter_image_batches(path: str) -> Iterator[list[Image]]:
    return (batch for _, batch in read_lists(path, {'images': Image}))


def get_file_names(images: Sequence[Image], path: str) -> list[str]:
    names = [image.file_name or image.coco_url or '' for image in images]
    if not all(names):
        raise UserError(f"An image in {path} has no 'file_name'; export it again as COCO JSON.")
    return names


def get_image_sizes(images: Sequence[Image]) -> np.ndarray:
    return np.array([(parse_float(image.width), parse_float(image.height)) for image in images])


def to_integer_ids(ids: Sequence[Id | None]) -> np.ndarray | None:
    try:
        return np.array(ids, np.int64)
    except (TypeError, ValueError, OverflowError):
        return None


def get_ids_if_unique(ids: np.ndarray | None) -> np.ndarray | None:
    return None if ids is None or (np.diff(np.sort(ids)) == 0).any() else ids


def read_file(path: str, options: ReaderOptions) -> Annotations:
    items_by_key: dict[str, list] = {}
    table_chunks = [np.zeros((0, 8))]
    image_ids: list[Id | None] = []
    category_ids: list[Id | None] = []
    item_types = {'images': Image, 'categories': Category, 'annotations': Annotation}
    for key, batch in read_lists(path, item_types):
        items_by_key.setdefault(key, [])
        if key == 'annotations':
            table_chunks.append(_parse_annotations(batch, path))
            image_ids += [annotation.image_id for annotation in batch]
            category_ids += [annotation.category_id for annotation in batch]
        else:
            items_by_key[key] += batch
    if missing_keys := [key for key in item_types if key not in items_by_key]:
        raise UserError(f"{path} has no '{missing_keys[0]}' list; export the labels as COCO JSON.")
    images, table = items_by_key['images'], np.concatenate(table_chunks)

    names = get_file_names(images, path)
    paths = create_file_finder(path, options).find_distinct(names, path)
    indices_by_path = group_by_key(zip(paths, range(len(paths))))
    row_by_name = {file: row for row, file in enumerate(indices_by_path)}
    box_images = _resolve_ids(
        image_ids, [image.id for image in images], paths, row_by_name, path, 'image'
    )
    is_empty = ~np.isfinite(table[:, :4]).all(1) | (table[:, 2:4] == 0).any(1)
    classes, labels = _resolve_labels(items_by_key['categories'], category_ids, is_empty, path)

    problems = []
    if duplicate_paths := [file for file, indices in indices_by_path.items() if len(indices) > 1]:
        problems.append(
            DataIssue(
                path,
                f'lists {format_truncated_list(duplicate_paths)} more than once; '
                'the boxes are merged',
            )
        )
    if mask_count := int(table[:, 7].sum()):
        message = 'with iscrowd=1 read as single objects, since CVAT sets iscrowd on every mask'
        problems.append(DataIssue(path, f'{format_count(mask_count, "mask")} {message}'))
    is_listed = box_images >= 0
    if not is_listed.all():
        unknown_ids = list(dict.fromkeys(image_ids[row] for row in np.flatnonzero(~is_listed)))
        message = (
            f'annotations of the image ids {format_truncated_list(unknown_ids)}, '
            'which it does not list'
        )
        if not is_listed.any():
            raise UserError(f'{path} has only {message}; export it again.')
        problems.append(DataIssue(path, f'has {(~is_listed).sum():,} {message}; they are skipped'))
    images, table = [images[indices[0]] for indices in indices_by_path.values()], table[is_listed]
    return Annotations(
        paths=list(row_by_name),
        sources=[path] * len(row_by_name),
        sizes=get_image_sizes(images),
        classes=classes,
        box_images=box_images[is_listed],
        boxes=np.hstack([table[:, :2], table[:, :2] + table[:, 2:4]]),
        labels=labels[is_listed],
        ids=get_ids_if_unique(to_integer_ids([image.id for image in images])),
        areas=table[:, 4],
        crowd=table[:, 5],
        difficult=table[:, 6],
        # Label Studio declares the stored size, but its boxes are on the upright image.
        exif='applied' if _is_from_label_studio(path) else None,
        problems=problems,
    )


def _parse_annotations(batch: list[Annotation], path: str) -> np.ndarray:
    """Return rows of x, y, width, height, area, crowd, difficult and is-CVAT-mask."""
    table = np.zeros((len(batch), 8))
    boxes = [annotation.bbox or _get_segmentation_box(annotation) for annotation in batch]
    if invalid_boxes := [box for box in boxes if len(box) != 4]:
        raise UserError(
            f'{path} has the bbox {invalid_boxes[0][:9]}; write it as [x, y, width, height].'
        )
    table[:, :4] = np.array(boxes, float).reshape(-1, 4)
    table[:, 4] = [parse_float(annotation.area or 0) for annotation in batch]
    table[:, 5] = [
        bool(annotation.iscrowd) and parse_flag(annotation.iscrowd) for annotation in batch
    ]
    table[:, 6] = [
        parse_flag(annotation.ignore) or parse_flag(annotation.difficult) for annotation in batch
    ]
    for index, annotation in enumerate(batch):
        if len(annotation.attributes) > len('null'):
            _apply_cvat_attributes(annotation, table[index])
    return table


def _apply_cvat_attributes(annotation: Annotation, row: np.ndarray) -> None:
    """Update `row`, in the layout of `_parse_annotations`, from `annotation.attributes`."""
    attributes = json.decode(annotation.attributes)
    if not isinstance(attributes, dict):
        return
    if parse_flag(attributes.get('difficult')):
        row[6] = True
    if parse_flag(attributes.get('iscrowd')) or parse_flag(attributes.get('is_crowd')):
        row[5] = True
    elif row[5] and 'occluded' in attributes and bytes(annotation.segmentation)[:1] == b'{':
        row[5], row[7] = False, True  # a brush mask or an ellipse, run-length encoded
    # The bbox of a polygon or a mask already includes the rotation.
    if attributes.get('rotation') and not json.decode(annotation.segmentation):
        x, y, width, height = row[:4].tolist()
        degrees = parse_float(attributes['rotation'])
        x1, y1, x2, y2 = get_rotated_bounds((x, y, x + width, y + height), degrees)
        row[:4] = x1, y1, x2 - x1, y2 - y1


def _get_segmentation_box(annotation: Annotation) -> list:
    from pycocotools import mask

    segmentation = json.decode(annotation.segmentation)
    try:
        if isinstance(segmentation, dict):
            if isinstance(segmentation['counts'], list):
                segmentation = mask.frPyObjects(segmentation, *segmentation['size'])
            return list(mask.toBbox(segmentation))
        x1, y1, x2, y2 = get_polygon_bounds(np.hstack(segmentation).astype(float).tolist())
        return [x1, y1, x2 - x1, y2 - y1]
    except (TypeError, ValueError, KeyError, OverflowError):
        return [0, 0, 0, 0]  # dropped and counted


def _normalize_id(value: Id | None) -> str:
    """Return the same string for 7, 7.0 and '7'."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _resolve_ids(
    referenced_ids: Sequence[Id | None],
    ids: Sequence[Id | None],
    names: Sequence[str],
    row_by_name: dict[str, int],
    path: str,
    entity_type: str,
) -> np.ndarray:
    """Return, for each referenced id, the row of the name that has it, or -1."""
    key_by_id = {value: _normalize_id(value) for value in set(referenced_ids)}
    referenced_keys = set(key_by_id.values())
    name_by_id: dict[str, str] = {}
    for key, name in zip(map(_normalize_id, ids), names):
        if name_by_id.setdefault(key, name) != name and key in referenced_keys:
            raise UserError(
                f"{path} gives the {entity_type} id {key} to both '{name_by_id[key]}' and "
                f"'{name}', so their boxes cannot be told apart; give each {entity_type} its "
                'own id.'
            )
    rows = {
        value: row_by_name[name_by_id[key]] if key in name_by_id else -1
        for value, key in key_by_id.items()
    }
    return np.fromiter(map(rows.__getitem__, referenced_ids), np.int64, len(referenced_ids))


def _resolve_labels(
    categories: list[Category], referenced_ids: list[Id | None], is_empty: np.ndarray, path: str
) -> tuple[list[str], np.ndarray]:
    if to_integer_ids([category.id for category in categories]) is not None:
        categories = sorted(categories, key=lambda category: int(category.id))
    referenced_keys = set(map(_normalize_id, set(referenced_ids)))
    supercategories = {category.supercategory for category in categories}
    # Roboflow lists the project as a parent category without boxes.
    categories = [
        category
        for category in categories
        if _normalize_id(category.id) in referenced_keys
        or category.name not in supercategories
        or category.supercategory == category.name
    ]
    names = [str(category.name).strip() for category in categories]
    if not all(names):
        raise UserError(f'A category in {path} has an empty name; give it one.')
    row_by_name = {name: row for row, name in enumerate(dict.fromkeys(names))}
    labels = _resolve_ids(
        referenced_ids,
        [category.id for category in categories],
        names,
        row_by_name,
        path,
        'category',
    )
    labels[is_empty & (labels < 0)] = 0  # dropped later, so it needs no category
    if (labels < 0).any():
        raise UserError(
            f'{path} has boxes of the category id {referenced_ids[labels.argmin()]}, which is not '
            "among its 'categories'; add it there."
        )
    return list(row_by_name), labels
