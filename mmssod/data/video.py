"""Reading and writing video files in constant memory."""

import os
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import VideoReformatter

from mmssod.data.files import PathLike
from mmssod.data.problems import DataIssue
from mmssod.errors import UserError, attach_filename
from mmssod.utils.validation import validate_integer

VIDEO_SUFFIXES = (
    *('.mp4', '.m4v', '.mov', '.mkv', '.webm', '.avi', '.wmv', '.asf', '.flv', '.ogv', '.3gp'),
    *('.mpg', '.mpeg', '.ts', '.mts', '.m2ts', '.mxf', '.h264', '.h265', '.hevc', '.mjpeg'),
)
DEFAULT_FRAME_RATE = 25.0
DURATION_TOLERANCE_FRAMES = 3  # Muxers differ in how they count the last frames.
OUTPUT_TIME_BASE = Fraction(1, 90_000)


class UnreadableVideoError(UserError):
    """A file from which no video frame can be decoded."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(
            f'{path} cannot be read as a video ({reason}): copy or export the file again.'
        )
        self.reason = reason


@dataclass(frozen=True)
class VideoFrame:
    """One decoded frame."""

    index: int  # among all decoded frames, from 0
    timestamp: float  # seconds after the first frame; strictly increasing
    image: np.ndarray  # (height, width, 3) uint8 BGR, upright


def is_video_name(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


class VideoReader:
    """The frames of a video file. Each iteration decodes the file in a background thread.

    Args:
        path: The video file.
        stride: Yield every `stride`-th frame.
        prefetch_count: The maximum number of frames that are decoded ahead of the consumer.

    Attributes:
        frame_rate: The average number of frames per second.
        duration: The declared duration in seconds, if any.
        frame_count: The declared or estimated number of frames, before the stride, if known.
        warning: After a complete iteration, a message if the file is truncated or corrupt.

    Raises:
        UnreadableVideoError: If the file has no video stream or, on iteration, no valid frame.
    """

    def __init__(self, path: PathLike, stride: int = 1, prefetch_count: int = 4) -> None:
        self.path, self._prefetch_count = os.fspath(path), prefetch_count
        self._stride = validate_integer('The frame stride', stride)
        self.warning: DataIssue | None = None
        with self._open_container() as container:
            stream = self._find_stream(container)
            self.frame_rate = float(
                stream.average_rate or stream.guessed_rate or DEFAULT_FRAME_RATE
            )
            self.duration = (
                _to_seconds(stream.duration, stream) or (container.duration or 0) / av.time_base
            ) or None
            self.frame_count = (
                stream.frames or round((self.duration or 0) * self.frame_rate) or None
            )

    def __iter__(self) -> Generator[VideoFrame]:
        with closing(self._iter_frames()) as frames:
            executor = ThreadPoolExecutor(1, 'video-decoder')
            try:
                futures = deque(
                    executor.submit(next, frames, None) for _ in range(self._prefetch_count)
                )
                while frame := futures.popleft().result():
                    futures.append(executor.submit(next, frames, None))
                    yield frame
            finally:
                executor.shutdown(cancel_futures=True)

    def _open_container(self) -> InputContainer:
        try:
            # FFmpeg would parse the start of a relative name such as `12:30.mp4` as a protocol.
            return av.open(os.path.abspath(self.path))
        except av.InvalidDataError as error:
            reason = 'it is not a video, or was cut off before its index was written'
            raise UnreadableVideoError(self.path, reason) from error
        except av.FFmpegError as error:
            raise UnreadableVideoError(self.path, str(error.strerror)) from error

    def _find_stream(self, container: InputContainer) -> av.VideoStream:
        for stream in container.streams.video:
            if not stream.disposition & Disposition.attached_pic:  # cover art
                return stream
        raise UnreadableVideoError(self.path, 'it has no video stream')

    def _iter_frames(self) -> Generator[VideoFrame]:
        reformatter, index, timestamp = VideoReformatter(), -1, 0.0
        with self._open_container() as container:
            for index, frame in enumerate(self._decode_stream(container)):
                if not index:
                    start_time, matrix = frame.time or 0.0, _get_display_matrix(frame)
                elif frame.time is not None and frame.time - start_time > timestamp:
                    timestamp = frame.time - start_time
                else:  # A raw stream has no timestamps, and those of joined files restart.
                    timestamp += 1 / self.frame_rate
                if index % self._stride == 0:
                    image = reformatter.reformat(frame, format='bgr24').to_ndarray()
                    yield VideoFrame(index, timestamp, _apply_display_matrix(image, matrix))
        if index < 0:
            raise UnreadableVideoError(self.path, 'no frame can be decoded')
        if self._is_corrupt:
            message = (
                f'is truncated or corrupt; using the {index + 1:,} frame(s) that decode, '
                f'up to {timestamp:.1f} s'
            )
            self.warning = DataIssue(self.path, message)

    def _decode_stream(self, container: InputContainer) -> Iterator[av.VideoFrame]:
        """Yield the frames that decode, and set `_is_corrupt` if any are missing."""
        stream = self._find_stream(container)
        stream.cctx.thread_type = 'AUTO'
        self._is_corrupt, end_time = False, 0.0
        try:
            for packet in container.demux():
                # Without a stream duration, `duration` is that of the longest stream.
                if packet.stream is stream or not stream.duration:
                    stream_timestamp = (packet.pts or packet.dts or 0) + (packet.duration or 0)
                    end_time = max(end_time, _to_seconds(stream_timestamp, packet.stream))
                if packet.stream is stream and packet.size:
                    yield from self._decode_packet(stream, packet)
        except av.FFmpegError:
            self._is_corrupt = True
        yield from self._decode_packet(stream, None)
        tolerance = DURATION_TOLERANCE_FRAMES / self.frame_rate
        self._is_corrupt |= 0 < end_time < (self.duration or 0) - tolerance

    def _decode_packet(
        self, stream: av.VideoStream, packet: av.Packet | None
    ) -> list[av.VideoFrame]:
        """Decode `packet`, or flush the decoder if it is None."""
        # A partial last packet would fail during the flush, which loses the buffered frames.
        if packet is not None and packet.is_corrupt:
            self._is_corrupt = True
            return []
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            self._is_corrupt = True
            return []
        for frame in frames:
            frame.time_base = stream.time_base  # unset after a flush
            self._is_corrupt |= frame.is_corrupt
        return frames


def _to_seconds(stream_timestamp: int | None, stream: av.stream.Stream | None) -> float:
    return (
        float(stream_timestamp * stream.time_base)
        if stream_timestamp and stream and stream.time_base
        else 0.0
    )


def _get_display_matrix(frame: av.VideoFrame) -> np.ndarray:
    """Return the (2, 2) matrix that maps a stored row vector (x, y) to the displayed one."""
    side_data = frame.side_data.get('DISPLAYMATRIX')
    if side_data is None:
        return np.eye(2)
    return np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]


def _apply_display_matrix(image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Rotate by the nearest multiple of 90 degrees, and mirror."""
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        image, matrix = image.transpose(1, 0, 2), matrix[::-1]
    x_step, y_step = np.where(matrix.diagonal() < 0, -1, 1)
    return np.ascontiguousarray(image[::y_step, ::x_step])


class VideoWriter:
    """Encodes frames as H.264 with their timestamps. A context manager.

    Args:
        path: The output file, whose suffix selects the container format.
        frame_rate: The nominal rate, which sets the last frame's duration.
    """

    def __init__(self, path: PathLike, frame_rate: float = DEFAULT_FRAME_RATE) -> None:
        self.path, self._last_pts = os.path.abspath(path), -1
        self._container = av.open(self.path, 'w')
        self._stream = self._container.add_stream(
            'libx264',
            Fraction(frame_rate).limit_denominator(1001),
            # B-frames would make the MP4 duration wrong at a variable frame rate.
            {'preset': 'veryfast', 'crf': '20', 'bf': '0', 'colorspace': 'smpte170m'},
            time_base=OUTPUT_TIME_BASE,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def write(self, image: np.ndarray, timestamp: float) -> None:
        """Append a (height, width, 3) uint8 BGR `image` at `timestamp` seconds.

        An odd height or width is padded by one pixel, which 4:2:0 chroma requires. Later frames
        are resized to the size of the first.
        """
        padding = [(0, side % 2) for side in image.shape[:2]]
        frame = av.VideoFrame.from_ndarray(np.pad(image, [*padding, (0, 0)], 'edge'), 'bgr24')
        if self._last_pts < 0:
            self._stream.cctx.width, self._stream.cctx.height = frame.width, frame.height
        self._last_pts = max(round(timestamp / OUTPUT_TIME_BASE), self._last_pts + 1)
        frame.pts, frame.time_base = self._last_pts, OUTPUT_TIME_BASE
        with attach_filename(self.path):
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        """Flush the encoder and close the file. No file is written if there was no frame."""
        with attach_filename(self.path), self._container:
            if self._last_pts >= 0:
                self._last_pts = -1
                self._container.mux(self._stream.encode())
