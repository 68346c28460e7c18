"""Running a model over image files."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from mmengine.logging import print_log

from mmssod.data.detections import Detections
from mmssod.data.image_set import PackedPaths
from mmssod.data.images import UnreadableImageError
from mmssod.data.tiled_detection import detect_tiled
from mmssod.data.tiling import Tiling
from mmssod.datasets.inference_dataset import InferenceDataset
from mmssod.datasets.loader import build_batch_loader, iter_batches
from mmssod.datasets.transforms import Rescale
from mmssod.datasets.transforms.inputs import make_pipeline_input
from mmssod.datasets.views import collate_view
from mmssod.engine.inputs import decode_inputs
from mmssod.models import Boxes, TeacherStudent, View
from mmssod.structures import box_ops
from mmssod.utils.memory import configure_malloc_pool_if_enabled


class ImageDetections(NamedTuple):
    index: int  # type: ignore[assignment]
    size: tuple[int, int]  # width and height of the original
    detections: dict[str, Detections]  # by 'teacher' or 'student'


def unpack_boxes(boxes: Boxes, view: View, batch: Mapping[str, Any]) -> list[Detections]:
    """Return each image's valid boxes in its original coordinates, as NumPy arrays."""
    xyxy = box_ops.transform_boxes(boxes.xyxy, view.inverses[:, None]).cpu().numpy()
    labels, scores, valid = (t.cpu().numpy() for t in (boxes.labels, boxes.scores, boxes.valid))
    sigmas = boxes.extras['sigmas'].cpu().numpy() if 'sigmas' in boxes.extras else None
    return [
        Detections(
            np.full(rows.sum(), index),
            xyxy[batch_index, rows].clip(0, np.tile(size, 2)),
            scores[batch_index, rows],
            labels[batch_index, rows],
            None if sigmas is None else sigmas[batch_index, rows],
        )
        for batch_index, (index, size, rows) in enumerate(
            zip(batch['indices'], batch['original_sizes'], valid)
        )
    ]


def detect_arrays(
    model: TeacherStudent, scale: Sequence[int], role: str, images: Sequence[np.ndarray]
) -> list[Detections]:
    """Detect on (H, W, 3) uint8 BGR images of one shape, as one batch resized to `scale`."""
    if model.data_preprocessor.device.type == 'cpu':
        configure_malloc_pool_if_enabled()
    samples = [Rescale()(make_pipeline_input(image, scale)) for image in images]
    view = View.from_batch(collate_view(samples), model.data_preprocessor)
    sizes = [image.shape[1::-1] for image in images]
    batch = dict(indices=range(len(images)), original_sizes=sizes)
    return unpack_boxes(model.detect(view, role), view, batch)


def raise_unreadable(path: str, reason: str) -> None:
    raise UnreadableImageError(path, reason)


def iter_inference_views(
    model: TeacherStudent,
    paths: PackedPaths | Sequence[str],
    scale: Sequence[int],
    order: Sequence[int],
    batch_size: int,
    num_workers: int,
    on_unreadable: Callable[[str, str], None],
) -> Generator[tuple[View, Mapping[str, Any]], None, None]:
    """Yield a view of resized images on the model's device, with its `InferenceDataset` batch."""
    chunks = (order[start : start + batch_size] for start in range(0, len(order), batch_size))
    dataset = InferenceDataset(
        paths, scale, model.data_preprocessor.pad_size_divisor, model.intensity_range
    )
    if model.data_preprocessor.device.type == 'cpu':
        configure_malloc_pool_if_enabled()
    with closing(iter_batches(build_batch_loader(dataset, chunks, num_workers))) as loaded_chunks:
        for chunk in loaded_chunks:
            for path, reason in chunk['unreadable']:
                on_unreadable(path, reason)
            for batch in chunk['batches']:
                yield View.from_batch(batch, model.data_preprocessor), batch


def detect_files(
    model: TeacherStudent,
    paths: PackedPaths | Sequence[str],
    scale: Sequence[int],
    roles: Sequence[str],
    order: Sequence[int] | None = None,
    batch_size: int = 8,
    num_workers: int = 0,
    on_unreadable: Callable[[str, str], None] = raise_unreadable,
    tiling: Tiling | None = None,
) -> Generator[ImageDetections, None, None]:
    """Yield the detections of each readable image, in constant memory.

    Args:
        scale: The size to resize the images to, as in `data.scale`.
        roles: The models to run: 'teacher', 'student' or both.
        order: Indices into `paths`, by default all. Results may be reordered within a batch.
        on_unreadable: Called with the path and the reason for each unreadable image.
        tiling: If set, each image's result is merged from its tiles, of which a batch has
            `batch_size`. `num_workers` is then unused.
    """
    order = range(len(paths)) if order is None else order
    if tiling is not None:
        # One thread: worker processes would each hold several large images, and copy them.
        sources = (paths[index] for index in order)
        inputs = decode_inputs(sources, model.intensity_range, 1, 1, on_unreadable, print_log)
        with closing(inputs):
            for position, _, image, _ in inputs:
                index, detections = order[position], {}
                for role in roles:
                    detect = partial(detect_arrays, model, scale, role)
                    merged = detect_tiled(image, tiling, detect, batch_size)
                    detections[role] = replace(merged, images=np.full(len(merged), index))
                yield ImageDetections(index, (image.shape[1], image.shape[0]), detections)
        return
    views = iter_inference_views(model, paths, scale, order, batch_size, num_workers, on_unreadable)
    with closing(views):
        for view, batch in views:
            role_detections = [
                unpack_boxes(model.detect(view, role), view, batch) for role in roles
            ]
            for index, size, *image_detections in zip(
                batch['indices'], batch['original_sizes'], *role_detections
            ):
                yield ImageDetections(index, size, dict(zip(roles, image_detections)))
