"""The outputs of `mmssod predict` other than labels: drawings and a ranking."""

import os
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath

import numpy as np

from mmssod.data.detections import Detections
from mmssod.data.formats.writers import RANKING_HEADER, Size, Writer, escape_path
from mmssod.data.video import VideoReader, VideoWriter
from mmssod.errors import UserError
from mmssod.visualization.drawing import JPEG_QUALITY, MIN_LONG_SIDE, draw_detections

MAX_LONG_SIDE = 2048
H264_SUFFIXES = ('.mp4', '.mov', '.mkv')


class VisualizationWriter(Writer):
    """Writes a JPEG of each image and an MP4 of each video, mirroring the input subdirectories.

    Attributes:
        pixels: The BGR image that the next `add` refers to. The caller sets it.
        max_long_side: Larger images are downscaled.
    """

    pixels: np.ndarray
    max_long_side = MAX_LONG_SIDE

    def start(self) -> None:
        self.output.mkdir()
        self._video_path: Path | None = None
        self._video_files = self._files.enter_context(ExitStack())

    def _create_path(self, name: PurePosixPath, suffix: str) -> Path:
        # Any other suffix stays in the name, so that a.png and a.jpg do not collide.
        file = self.output / name
        while file.suffix != suffix or file.exists():
            file = file.with_name(file.name + suffix)
        file.parent.mkdir(parents=True, exist_ok=True)
        return file

    def _create_video_path(self, name: PurePosixPath) -> Path:
        return self._create_path(name, '.mp4')

    def write(
        self, image: Path, name: PurePosixPath, size: Size, boxes: list, detections: Detections
    ) -> None:
        if self.frame is None:
            long_side = int(np.clip(max(size), MIN_LONG_SIDE, self.max_long_side))
            visualization = draw_detections(self.pixels, detections, self.classes, 0, long_side)
            visualization.save(self._create_path(name, '.jpg'), quality=JPEG_QUALITY)
            return
        if image != self._video_path:
            self._video_files.close()
            path = self._create_video_path(name.with_name(image.name))
            video = VideoWriter(path, VideoReader(image).frame_rate)
            self._video_path, self._video = image, self._video_files.enter_context(video)
        visualization = draw_detections(self.pixels, detections, self.classes, 0)
        pixels = np.frombuffer(visualization.tobytes('raw', 'BGR'), np.uint8).reshape(
            self.pixels.shape
        )
        self._video.write(pixels, self.frame.timestamp)

    def finish(self) -> None:
        pass


class _SingleVideoWriter(VisualizationWriter):
    def _create_video_path(self, name: PurePosixPath) -> Path:
        return self.output / self.destination.name


@contextmanager
def open_video_file(output: str, classes: Sequence[str], image_root: str) -> Iterator[Writer]:
    """Like `open_writer` with `VisualizationWriter`, for one video that is drawn into `output`."""
    destination = Path(os.path.abspath(output))
    if destination.suffix.lower() not in H264_SUFFIXES:
        raise UserError(
            f'--draw {output} must be a directory or end in {", ".join(H264_SUFFIXES)}.'
        )
    # Unlike a directory with its manifest, a video cannot be recognized as an earlier output.
    if os.path.lexists(destination):
        raise UserError(f'--draw {output} exists: choose another path, or remove it.')
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix='.mmssod-', dir=destination.parent) as directory:
        staging_directory = Path(directory, 'new')
        with ExitStack() as files:
            yield _SingleVideoWriter(
                staging_directory, destination, classes, Path(image_root), files
            )
        (staging_directory / destination.name).replace(destination)


class RankingWriter(Writer):
    """Writes the image paths in order of decreasing uncertainty score."""

    def start(self) -> None:
        # Paths are buffered on disk, so memory grows by 16 bytes per image.
        self._unsorted_file = self._open(self.output.with_suffix('.unsorted'))
        self._offsets, self._uncertainties = array('q'), array('d')

    def write(
        self, image: Path, name: PurePosixPath, size: Size, boxes: list, detections: Detections
    ) -> None:
        self._offsets.append(self._unsorted_file.tell())
        # A box adds 1 at score 0.5, and 0 at score 0 or 1.
        self._uncertainties.append(float((4 * detections.scores * (1 - detections.scores)).sum()))
        self._unsorted_file.write(escape_path(image) + '\n')

    def finish(self) -> None:
        ranking_file = self._open(self.output)
        ranking_file.write(RANKING_HEADER)
        for index in np.argsort(-np.asarray(self._uncertainties), kind='stable'):
            self._unsorted_file.seek(self._offsets[index])
            ranking_file.write(self._unsorted_file.readline())
