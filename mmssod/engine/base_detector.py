"""The inference interface that the PyTorch and ONNX Runtime detectors share, without PyTorch."""

import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mmssod.data.config import parse_tiling
from mmssod.data.decoding import IntensityRange
from mmssod.data.detections import Detections
from mmssod.data.files import PathLike, walk_directory
from mmssod.data.images import is_image_name
from mmssod.data.tiled_detection import describe_oversized_image, detect_tiled
from mmssod.data.tiling import Tiling
from mmssod.data.video import VideoFrame, is_video_name
from mmssod.engine.inputs import BATCH_SIZE, ImageInput, batch_inputs, decode_inputs
from mmssod.engine.prediction import Prediction
from mmssod.errors import UserError
from mmssod.evaluation.thresholds import get_threshold_array
from mmssod.utils.validation import validate_integer, validate_number

if TYPE_CHECKING:
    from mmssod.engine.segmentation import Segmenter

EXPORT_FORMAT_VERSION = 1


class SourceResult(NamedTuple):
    """The detections in one image or video frame, before any score threshold."""

    source_index: int
    path: str | None  # None for an image in memory
    image: np.ndarray  # (height, width, 3) uint8 BGR
    frame: VideoFrame | None
    detections: Detections

    @property
    def size(self) -> tuple[int, int]:
        """The image's width and height."""
        return self.image.shape[1], self.image.shape[0]


def emit_warning(message: str) -> None:
    """Issue a `UserWarning` that points at the caller of this package."""
    warnings.warn(
        message, skip_file_prefixes=(f'{Path(__file__).parents[1]}{os.sep}',), stacklevel=2
    )


class BaseDetector:
    """Decoding, batching, tiling, thresholds and polygons around a subclass's `_detect_batch`.

    Attributes:
        checkpoint: The file that the weights were read from.
        role: 'teacher' or 'student'; 'model' for an export that does not record it.
        scale: The size that each image or tile is resized to fit within, if it is recorded.
        score_thresholds: The validated threshold of each class, if there are any.
        tiling: How images are divided into tiles, if they are.
        training_image_size: The width and height of a typical training image, if recorded.
        refiners: The refiners that are applied to the boxes.
        segmenter: If set, it adds a polygon to each box.
    """

    checkpoint: Path
    classes: tuple[str, ...]
    role: str
    scale: tuple[int, int] | None
    intensity_range: IntensityRange
    score_thresholds: Mapping[str, float] | None = None
    tiling: Tiling | None = None
    training_image_size: tuple[int, int] | None = None
    refiners: Mapping[str, Any]
    segmenter: 'Segmenter | None' = None
    is_training_checkpoint = False
    warn_on_oversized_images = True  # False if the user has switched tiling off

    @property
    def device(self) -> str:
        """The device's name, such as 'cpu' or 'cuda:0'."""
        raise NotImplementedError

    def _apply_export_metadata(self, metadata: Mapping[str, Any]) -> None:
        if metadata.get('format_version', EXPORT_FORMAT_VERSION) != EXPORT_FORMAT_VERSION:
            raise UserError(f'{self.checkpoint} is from a newer mmssod: upgrade mmssod.')
        self.role = metadata.get('role', self.role)
        self.score_thresholds = metadata.get('score_thresholds')
        self.tiling = parse_tiling(metadata.get('tiling'))
        self.training_image_size = metadata.get('image_size')

    def _detect_batch(self, images: Sequence[np.ndarray]) -> list[Detections]:
        """Return the detections of each BGR image, of any size, in that image's pixels."""
        raise NotImplementedError

    def _refine_boxes(self, image: np.ndarray, detections: Detections) -> Detections:
        return detections

    def _detect_untiled(self, images: Sequence[np.ndarray]) -> list[Detections]:
        results = []
        for image, detections in zip(images, self._detect_batch(images)):
            # A box that lies entirely in the padding has no area after clipping.
            has_area = (detections.boxes[:, 2:] > detections.boxes[:, :2]).all(1)
            results.append(self._refine_boxes(image, detections[has_area]))
        return results

    def detect_images(
        self, images: Sequence[np.ndarray], batch_size: int = BATCH_SIZE
    ) -> list[Detections]:
        """Return all detections of each uint8 BGR image. `batch_size` applies to its tiles."""
        if self.tiling is None:
            return self._detect_untiled(images)
        return [
            detect_tiled(image, self.tiling, self._detect_untiled, batch_size) for image in images
        ]

    def detect_sources(
        self,
        sources: Iterable[ImageInput],
        frame_stride: int = 1,
        batch_size: int = BATCH_SIZE,
        num_workers: int = 0,
        on_unreadable: Callable[[str, str], None] | None = None,
        on_warning: Callable[[str], None] = emit_warning,
    ) -> Generator[SourceResult, None, None]:
        """Yield a result for each image and video frame, in order and in constant memory.

        See `decode_inputs` for the arguments. `on_warning` also gets one message if an image is
        far larger than the training images.
        """
        validate_integer('frame_stride', frame_stride)
        validate_integer('batch_size', batch_size)
        inputs = decode_inputs(
            sources, self.intensity_range, frame_stride, num_workers, on_unreadable, on_warning
        )
        should_check_size = self.tiling is None and self.warn_on_oversized_images
        with closing(inputs):
            for batch in batch_inputs(inputs, batch_size):
                images = [item.image for item in batch]
                for item, detections in zip(batch, self.detect_images(images, batch_size)):
                    indices = np.full(len(detections), item.source_index)
                    result = SourceResult(*item, replace(detections, images=indices))
                    if should_check_size and (
                        message := self._describe_oversized_image(result.size)
                    ):
                        on_warning(message)
                        should_check_size = False
                    yield result

    def _describe_oversized_image(self, size: tuple[int, int]) -> str | None:
        return self.scale and describe_oversized_image(size, self.scale, self.training_image_size)

    def detect_files(
        self,
        paths: Iterable[str],
        batch_size: int = BATCH_SIZE,
        num_workers: int = 0,
        on_unreadable: Callable[[str, str], None] | None = None,
    ) -> Generator[tuple[int, tuple[int, int], Detections], None, None]:
        """Yield each readable image's index, width and height, and all its detections, in order."""
        results = self.detect_sources(paths, 1, batch_size, num_workers, on_unreadable)
        with closing(results):
            for result in results:
                yield result.source_index, result.size, result.detections

    def get_thresholds(self, min_score: float | None = None) -> np.ndarray:
        """Return each class's threshold: `min_score`, else the validated one, else the default."""
        if min_score is None:
            return get_threshold_array(self.score_thresholds, self.classes)
        return np.full(len(self.classes), validate_number('min_score', min_score, 0, 1))

    def select_detections(self, result: SourceResult, thresholds: np.ndarray) -> Detections:
        """Return the detections that reach their class's threshold, with polygons if enabled."""
        scores, labels = result.detections.scores, result.detections.labels
        selected = result.detections[scores >= thresholds[labels].astype(scores.dtype)]
        if self.segmenter is None:
            return selected
        polygons = self.segmenter.compute_polygons(result.image, selected.boxes)
        return replace(selected, polygons=polygons)

    def stream(
        self,
        images: ImageInput | Iterable[ImageInput],
        min_score: float | None = None,
        batch_size: int = BATCH_SIZE,
        *,
        frame_stride: int = 1,
    ) -> Generator[Prediction, None, None]:
        """Yield a prediction for each image and video frame, in order and in constant memory.

        A prediction releases its `image` when the next one is requested. See `__call__` for the
        arguments.
        """
        thresholds = self.get_thresholds(min_score)
        sources = _expand_directories([images] if _is_single_source(images) else images)
        with closing(self.detect_sources(sources, frame_stride, batch_size)) as results:
            for result in results:
                detections, frame = self.select_detections(result, thresholds), result.frame
                prediction = Prediction(
                    detections.boxes,
                    [self.classes[label] for label in detections.labels],
                    detections.scores,
                    detections.labels,
                    detections.sigmas,
                    detections.polygons,
                    result.size,
                    path=result.path and os.path.abspath(result.path),
                    frame_index=None if frame is None else frame.index,
                    timestamp=None if frame is None else frame.timestamp,
                    image=result.image,
                    intensity_range=self.intensity_range,
                )
                yield prediction
                prediction.image = None

    def __call__(
        self, images: Any, min_score: float | None = None, *, frame_stride: int = 1
    ) -> Any:
        """Detect objects in images or videos.

        Args:
            images: The path of an image, a video or a directory, a Pillow image, a uint8 or uint16
                BGR array, or an iterable of these.
            min_score: Score threshold of the returned boxes; by default `get_thresholds()`.
            frame_stride: Use every `frame_stride`-th frame of a video.

        Returns:
            A `Prediction` for one image, and otherwise a list with one per image and frame.
        """
        is_single = _is_single_source(images)
        predictions = []
        for prediction in self.stream(images, min_score, frame_stride=frame_stride):
            # A file can be read again, and an iterator's images may not fit in memory together.
            retains_image = not prediction.path and (
                is_single or isinstance(images, list | tuple | np.ndarray)
            )
            predictions.append(replace(prediction) if retains_image else prediction)
        is_collection = not is_single or (
            isinstance(images, str | os.PathLike)
            and (is_video_name(path := os.path.expanduser(images)) or os.path.isdir(path))
        )
        return predictions if is_collection else predictions[0]


def _is_single_source(images: Any) -> bool:
    if isinstance(images, np.ndarray):
        return images.ndim != 4 and images.dtype.kind not in 'UO'
    return isinstance(images, str) or not isinstance(images, Iterable)


def _expand_directories(sources: Any) -> Iterator[ImageInput]:
    for source in sources:
        if isinstance(source, str | os.PathLike) and os.path.isdir(os.path.expanduser(source)):
            yield from _list_directory(source)
        else:
            yield source


def _list_directory(root: PathLike) -> list[str]:
    paths = [
        os.path.join(directory, name)
        for directory, names in walk_directory(os.path.expanduser(root))
        for name in names
        if is_image_name(name) or is_video_name(name)
    ]
    if not paths:
        raise UserError(f'The directory {root} has no images or videos: check the path.')
    return paths
