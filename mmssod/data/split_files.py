"""Formatting one part of a split as COCO JSON or as an image list."""

import json
import os

import numpy as np

from mmssod.data.image_set import ImageSet


def get_common_directory(images: ImageSet) -> str:
    return os.path.commonpath(list({os.path.dirname(path) for path in images.paths}))


def format_image_list(images: ImageSet) -> str:
    return ''.join(f'{path}\n' for path in images.paths)


def format_coco_json(images: ImageSet, root: str, labeled: bool) -> str:
    """Format with the original image ids, names relative to `root` and 1-based classes."""
    start = len(os.path.join(root, ''))
    entries = [
        dict(id=id_, file_name=path[start:].replace(os.sep, '/'), width=width, height=height)
        for id_, path, (width, height) in zip(
            images.ids.tolist(), images.paths, images.sizes.tolist()
        )
    ]
    categories = [dict(id=id_, name=name) for id_, name in enumerate(images.classes, 1)]
    annotations = _build_annotations(images) if labeled else []
    return json.dumps(dict(info={}, categories=categories, images=entries, annotations=annotations))


def _build_annotations(images: ImageSet) -> list[dict]:
    top_left, box_sizes = images.boxes[:, :2], images.boxes[:, 2:] - images.boxes[:, :2]
    columns = dict(
        id=np.arange(len(top_left)) + 1,
        image_id=images.ids[images.box_images],
        category_id=images.labels + 1,
        bbox=np.hstack([top_left, box_sizes]).round(6),
        area=images.areas,
        iscrowd=images.crowd.astype(int),
        ignore=images.difficult.astype(int),
    )
    return [
        dict(zip(columns, row)) for row in zip(*(column.tolist() for column in columns.values()))
    ]
