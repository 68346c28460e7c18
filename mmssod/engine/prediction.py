"""`Prediction`, the result for one image or video frame in the Python API."""

import io
import os
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
from PIL import Image

from mmssod.data.decoding import DEFAULT_INTENSITY_RANGE, IntensityRange
from mmssod.data.detections import Detections
from mmssod.data.files import PathLike
from mmssod.data.images import read_image
from mmssod.data.video import VideoReader
from mmssod.errors import UserError
from mmssod.utils.fileio import atomic_write
from mmssod.visualization.drawing import JPEG_QUALITY, MAX_JPEG_SIDE, MIN_LONG_SIDE, draw_detections

if TYPE_CHECKING:
    import supervision

MAX_INLINE_SIDE = 1280


@dataclass(eq=False, repr=False)
class Prediction:
    """The objects in one image or video frame, in order of decreasing score."""

    boxes: np.ndarray  # (objects, 4): x1, y1, x2, y2 in the image's pixels
    names: list[str]
    scores: np.ndarray
    labels: np.ndarray  # indices into the detector's `classes`
    sigmas: np.ndarray | None  # (objects, 4): left, top, right, bottom, if the head has them
    polygons: np.ndarray | None  # (objects,): each outline as (points, 2) x, y
    image_size: tuple[int, int]  # width and height
    path: str | None = None  # of the image or video; None for an image in memory
    frame_index: int | None = None
    timestamp: float | None = None  # in seconds from the first frame
    image: np.ndarray | None = None  # uint8 BGR; None once released
    intensity_range: IntensityRange = DEFAULT_INTENSITY_RANGE

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        counts = [f'{count} {name}' for name, count in Counter(self.names).most_common()]
        source = self.path or '{} x {} image'.format(*self.image_size)
        frame = '' if self.frame_index is None else f', frame {self.frame_index}'
        return f'<Prediction for {source}{frame}: {", ".join(counts) or "no objects"}>'

    def _load_image(self) -> np.ndarray:
        if self.image is not None:
            return self.image
        if self.path is None:
            raise UserError(
                'The pixels of an image from an iterator are released when the next prediction is '
                'requested: draw inside the loop over `stream`, or pass the images as a list.'
            )
        if self.frame_index is None:
            return read_image(self.path, self.intensity_range)
        with closing(iter(VideoReader(self.path, stride=self.frame_index or 1))) as frames:
            for frame in frames:
                if frame.index == self.frame_index:
                    return frame.image
        raise UserError(f'{self.path} no longer has a frame {self.frame_index}: predict again.')

    def draw(self, long_side: int | None = None) -> Image.Image:
        """Return the image with its boxes, captions and polygons.

        Args:
            long_side: The result's long side; by default the image's, but at least 512 pixels.
        """
        detections = Detections(
            np.zeros(len(self), int), self.boxes, self.scores, self.labels, polygons=self.polygons
        )
        classes = dict(zip(self.labels.tolist(), self.names))
        long_side = long_side or max(*self.image_size, MIN_LONG_SIDE)
        return draw_detections(self._load_image(), detections, classes, 0, long_side)

    def save(self, path: PathLike) -> Path:
        """Write the result of `draw`, in the format of the suffix of `path`, and return `path`."""
        path = Path(path).expanduser()
        image_format = Image.registered_extensions().get(path.suffix.lower())
        if image_format not in Image.SAVE:
            raise UserError(f'path must end in an image suffix, such as .jpg or .png, not {path}.')
        if self.path and path.exists() and os.path.exists(self.path) and path.samefile(self.path):
            raise UserError(f'{path} is the input image, which would be lost: choose another path.')
        is_too_long = image_format == 'JPEG' and max(self.image_size) > MAX_JPEG_SIDE
        drawing = self.draw(MAX_JPEG_SIDE if is_too_long else None)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            drawing.save(file, image_format, quality=JPEG_QUALITY)
        return path

    def _repr_jpeg_(self) -> bytes | None:
        """Return the image that IPython displays, or None, for `repr`, if there are no pixels."""
        if self.image is None and self.path is None:
            return None
        file = io.BytesIO()
        long_side = int(np.clip(max(self.image_size), MIN_LONG_SIDE, MAX_INLINE_SIDE))
        self.draw(long_side).save(file, 'JPEG', quality=JPEG_QUALITY)
        return file.getvalue()

    def to_supervision(self) -> 'supervision.Detections':
        """Convert to `supervision.Detections`, with `class_name` and, from polygons, masks."""
        try:
            import supervision
        except ImportError as error:
            raise UserError('to_supervision needs supervision: pip install supervision.') from error
        masks = None
        if self.polygons is not None:
            masks = np.zeros((len(self), *self.image_size[::-1]), bool)
            for mask, polygon in zip(masks, self.polygons):
                # A pixel's center is half a pixel from its index.
                vertices = np.round(polygon - 0.5).astype(np.int32)
                # Filling in place leaves the memory pages outside the polygon unallocated.
                cv2.fillPoly(mask.view(np.uint8), [vertices], (1,))
        return supervision.Detections(
            xyxy=self.boxes.copy(),
            mask=masks,
            confidence=self.scores.copy(),
            class_id=self.labels.copy(),
            data={'class_name': np.array(self.names, str)},
        )
