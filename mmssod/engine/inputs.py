"""Decoding the inputs of inference, which are image files, videos and arrays, without PyTorch."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from mmssod.data.decoding import IntensityRange, decode_image, map_intensities
from mmssod.data.files import PathLike
from mmssod.data.images import UnreadableImageError, read_image
from mmssod.data.video import UnreadableVideoError, VideoFrame, VideoReader, is_video_name
from mmssod.errors import UserError

type ImageInput = PathLike | np.ndarray | Image.Image
BATCH_SIZE = 8
# A batch of larger images ends early, which bounds the memory of their undownscaled pixels.
MAX_BATCH_PIXELS = 2**25


class DecodedInput(NamedTuple):
    source_index: int
    path: str | None  # None for an image in memory
    image: np.ndarray  # (height, width, 3) uint8 BGR
    frame: VideoFrame | None = None


def to_bgr_array(image: Any, intensity_range: IntensityRange) -> np.ndarray:
    """Return a copy of a Pillow image or an array as (height, width, 3) uint8 BGR."""
    if isinstance(image, Image.Image):
        return decode_image(ImageOps.exif_transpose(image), None, intensity_range)
    is_array = isinstance(image, np.ndarray)
    if is_array and image.dtype in (np.uint8, np.uint16) and image.ndim in (2, 3) and image.size:
        channels = np.atleast_3d(image)
        if channels.shape[2] in (1, 3):
            if channels.dtype == np.uint16:
                channels = map_intensities(channels, intensity_range)
            return np.broadcast_to(channels, (*image.shape[:2], 3)).copy()
    description = f'{image.dtype} of shape {image.shape}' if is_array else type(image).__name__
    raise UserError(
        'An image must be a path, a Pillow image, or a uint8 or uint16 array of height x width x 3 '
        f'(BGR) or height x width, not {description}.'
    )


def compute_resized_size(image: np.ndarray, scale: Sequence[int]) -> tuple[int, int]:
    """Return the width and height of `image` after `Rescale` fits it within `scale`."""
    height, width = image.shape[:2]
    factor = min(limit / side for limit, side in zip(sorted(scale), sorted((height, width))))
    return max(int(width * factor + 0.5), 1), max(int(height * factor + 0.5), 1)


def decode_inputs(
    sources: Iterable[ImageInput],
    intensity_range: IntensityRange,
    frame_stride: int,
    num_workers: int,
    on_unreadable: Callable[[str, str], None] | None,
    on_warning: Callable[[str], None],
) -> Generator[DecodedInput, None, None]:
    """Yield each image and each video's frames, in order, decoding ahead of the consumer.

    Args:
        sources: Paths of images or videos, Pillow images, or arrays.
        intensity_range: How samples of more than 8 bits map to 0..255.
        frame_stride: Yield every `frame_stride`-th frame of a video.
        num_workers: The number of threads that decode image files; 0 for the calling thread.
        on_unreadable: Called with the path and the reason of a file that is skipped. If None,
            such a file raises `UserError`.
        on_warning: Called with the message for a video that is only partly decodable.
    """

    def read_source(index: int, source: Any) -> Iterator[DecodedInput]:
        if not is_video_name(source):
            yield DecodedInput(index, source, read_image(source, intensity_range))
            return
        reader = VideoReader(source, frame_stride, prefetch_count=BATCH_SIZE)
        with closing(iter(reader)) as frames:
            for frame in frames:
                yield DecodedInput(index, source, frame.image, frame)
        if reader.warning:
            on_warning(str(reader.warning))

    def drain_queue(remaining_count: int) -> Iterator[DecodedInput]:
        while len(queue) > remaining_count:
            path, inputs = queue.popleft()
            try:
                yield from inputs.result() if isinstance(inputs, Future) else inputs
            except (UnreadableImageError, UnreadableVideoError) as error:
                if on_unreadable is None:
                    raise
                on_unreadable(path, error.reason)

    queue: deque[tuple[str, Future[list[DecodedInput]] | Iterator[DecodedInput]]] = deque()
    with ThreadPoolExecutor(max(num_workers, 1)) as executor:
        for index, source in enumerate(sources):
            if isinstance(source, str | os.PathLike):
                path = os.path.expanduser(source)
                inputs = read_source(index, path)
                is_threaded = num_workers and not is_video_name(path)
                queue.append((path, executor.submit(list, inputs) if is_threaded else inputs))
                yield from drain_queue(num_workers)
            else:
                yield from drain_queue(0)
                # The copy is necessary, as a video reader may reuse its buffer for the next frame.
                yield DecodedInput(index, None, to_bgr_array(source, intensity_range))
        yield from drain_queue(0)


def batch_inputs(inputs: Iterable[DecodedInput], batch_size: int) -> Iterator[list[DecodedInput]]:
    """Group `inputs` into lists of up to `batch_size` images and about `MAX_BATCH_PIXELS`."""
    batch, pixel_count = [], 0
    for item in inputs:
        batch.append(item)
        pixel_count += item.image.shape[0] * item.image.shape[1]
        if len(batch) >= batch_size or pixel_count >= MAX_BATCH_PIXELS:
            yield batch
            batch, pixel_count = [], 0
    if batch:
        yield batch
