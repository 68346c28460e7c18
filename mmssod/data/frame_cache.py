"""Extracting the sampled frames of videos to JPEG files in the user's cache directory.

The frames depend only on the videos and the options, never on the state of the cache. So a
resumed run gets the same files after an eviction.
"""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from platformdirs import user_cache_path
from tqdm import tqdm

from mmssod.data.fingerprints import FINGERPRINT, compute_thumbnail_and_hash, get_file_size
from mmssod.data.frame_sampling import DEFAULT_INTERVAL, get_frame_name, sample_frames
from mmssod.data.hash_index import HashIndex
from mmssod.data.problems import DataIssue
from mmssod.data.video import UnreadableVideoError, VideoFrame, VideoReader
from mmssod.errors import attach_filename
from mmssod.utils.cache_directory import CacheDirectory, open_cache_directory
from mmssod.utils.fileio import write_json
from mmssod.utils.validation import validate_positive

CACHE_VERSION = 1  # Change it along with the sampling or the encoding.
JPEG_QUALITY = 92
MIN_FRAME_BYTES = 100_000  # Each frame counts at least this much, which also bounds their number.
TYPICAL_BYTES_PER_SECOND = 1e6  # Estimates the duration of a raw stream.
INDEX_NAME, HASHES_NAME = 'index.json', 'hashes.bin'
HASH_RECORD = np.dtype([('timestamp', '<f8'), ('hash', FINGERPRINT['hash'])])
HASH_BATCH_SIZE = 4096
MAX_SOURCE_DISTANCE = 16  # Bits of 256 between a frame and an image that was exported from it.
EXCLUSION_SECONDS = 2.0


@dataclass(frozen=True)
class VideoOptions:
    """The options of `data.video`."""

    interval: float = DEFAULT_INTERVAL
    cache_size_gb: float = 10.0

    def __post_init__(self) -> None:
        validate_positive('data.video.interval', self.interval, 86_400)
        validate_positive('data.video.cache_size_gb', self.cache_size_gb, 1_000_000)


@dataclass(frozen=True)
class CachedVideo:
    """The sampled frames of the video `path`, as files in `directory`."""

    path: str
    directory: Path
    frame_indices: np.ndarray  # (frames,)
    timestamps: np.ndarray  # (frames,) seconds
    messages: list[str]

    @property
    def frame_paths(self) -> list[str]:
        return [str(self.directory / get_frame_name(self.path, i)) for i in self.frame_indices]


def extract_frames(
    paths: Sequence[str], options: VideoOptions | None = None
) -> tuple[list[CachedVideo], list[DataIssue]]:
    """Sample each video, or reuse its cached frames. They stay until this process exits.

    The videos share `options.cache_size_gb` in proportion to their durations.

    Returns:
        The readable videos in order, and a problem per unreadable, truncated or subsampled one.
    """
    if not paths:
        return [], []
    options, videos, problems, durations = options or VideoOptions(), [], [], {}
    cache = open_cache_directory(user_cache_path('mmssod') / 'frames')
    for path in paths:
        durations[path] = get_file_size(path) / TYPICAL_BYTES_PER_SECOND
        with suppress(UnreadableVideoError):  # reported below
            durations[path] = VideoReader(path).duration or durations[path]
    max_bytes = options.cache_size_gb * 1e9
    bytes_per_second = max_bytes / (sum(durations.values()) or 1)
    for path, duration in durations.items():
        # A power of two, so that adding a video rarely changes the frames of the others.
        size_limit = 2 ** math.floor(math.log2(max(bytes_per_second * duration, 1)))
        try:
            videos.append(_load_or_extract(cache, path, options.interval, size_limit))
        except UnreadableVideoError as error:
            problems.append(DataIssue(path, f'cannot be read as a video ({error.reason}); skipped'))
        else:
            problems += [DataIssue(path, message) for message in videos[-1].messages]
    cache.evict_entries(max_bytes)
    return videos, problems


def _load_or_extract(
    cache: CacheDirectory, path: str, interval: float, size_limit: int
) -> CachedVideo:
    if not os.path.isfile(path):
        raise UnreadableVideoError(path, 'no such file')
    file_stat = os.stat(path)
    version = (CACHE_VERSION, float(interval), file_stat.st_size, file_stat.st_mtime_ns)
    key = hashlib.sha256(ascii((os.path.abspath(path), version)).encode()).hexdigest()
    # An entry that was not subsampled is valid for every `size_limit` that it fits.
    complete_path, subsampled_path = (
        cache.path / f'{key}-complete',
        cache.path / f'{key}-{size_limit}',
    )
    cache.pin_entries([complete_path.name, subsampled_path.name])
    with cache.lock(key[:2]):  # The ranks of a distributed run wait for the first.
        while not (
            video := _read_entry(path, complete_path, size_limit)
            or _read_entry(path, subsampled_path)
        ):
            shutil.rmtree(subsampled_path, ignore_errors=True)
            subsampled_path.mkdir()
            with attach_filename(cache.path):
                if _write_entry(path, subsampled_path, interval, size_limit) == 1:
                    shutil.rmtree(complete_path, ignore_errors=True)
                    subsampled_path.rename(complete_path)
    return video


def _read_entry(path: str, directory: Path, size_limit: float = math.inf) -> CachedVideo | None:
    """Return the entry and mark it as used; None if it is incomplete or over `size_limit`."""
    try:
        metadata = json.loads((directory / INDEX_NAME).read_bytes())
    except FileNotFoundError:
        return None
    indices, timestamps, sizes = map(np.array, zip(*metadata['frames']))
    video = CachedVideo(path, directory, indices, timestamps, metadata['messages'])
    actual_sizes = map(get_file_size, [str(directory / HASHES_NAME), *video.frame_paths])
    if list(actual_sizes) != [metadata['hash_bytes'], *sizes] or _exceeds_size_limit(
        sizes, size_limit
    ):
        return None
    os.utime(directory)
    return video


def _exceeds_size_limit(sizes: np.ndarray | list[int], size_limit: float) -> bool:
    return len(sizes) > 1 and np.maximum(sizes, MIN_FRAME_BYTES).sum() > size_limit


def _write_entry(path: str, directory: Path, interval: float, size_limit: int) -> int:
    """Write every n-th sampled frame; return n, the least power of two within `size_limit`."""
    reader, stride = VideoReader(path), 1
    rows: list[tuple[int, float]] = []
    sizes: list[int] = []
    progress = tqdm(
        reader, f'Sampling {os.path.basename(path)}', reader.frame_count, False, disable=None
    )
    with open(directory / HASHES_NAME, 'wb') as file:
        for sample_index, frame in enumerate(
            sample_frames(_record_hashes(progress, file), interval)
        ):
            if sample_index % stride:
                continue
            _, jpeg = cv2.imencode('.jpg', frame.image, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
            rows.append((frame.index, frame.timestamp))
            sizes.append((directory / get_frame_name(path, frame.index)).write_bytes(jpeg.data))
            while _exceeds_size_limit(sizes, size_limit):
                for index, _ in rows[1::2]:
                    (directory / get_frame_name(path, index)).unlink()
                rows, sizes, stride = rows[::2], sizes[::2], stride * 2
        hash_bytes = file.tell()
    messages = [reader.warning.message] if reader.warning else []
    if stride > 1:
        messages.append(
            f'only 1 in {stride} sampled frames is used, to fit data.video.cache_size_gb'
        )
    frames = [(*row, size) for row, size in zip(rows, sizes)]
    write_json(
        directory / INDEX_NAME, dict(frames=frames, hash_bytes=hash_bytes, messages=messages)
    )
    return stride


def _record_hashes(frames: Iterable[VideoFrame], file: BinaryIO) -> Iterator[VideoFrame]:
    """Yield `frames`, and write a `HASH_RECORD` of each, sampled or not, to `file`."""
    for frame in frames:
        _, perceptual_hash = compute_thumbnail_and_hash(
            cv2.cvtColor(frame.image, cv2.COLOR_BGR2GRAY)
        )
        file.write(np.array((frame.timestamp, perceptual_hash), HASH_RECORD).tobytes())
        yield frame


def find_adjacent_frames(videos: Sequence[CachedVideo], hashes: np.ndarray) -> list[np.ndarray]:
    """Find the sampled frames within `EXCLUSION_SECONDS` of a frame that an image was taken from.

    With a moving camera, those frames show the image's objects without resembling it. Only each
    image's best match counts, since all frames of a fixed camera match.

    Args:
        videos: The result of `extract_frames`.
        hashes: (images, 32) uint8, the `hash` field of fingerprints.

    Returns:
        For each video, a mask of its sampled frames.
    """
    hash_index = HashIndex(hashes)
    matches: dict[int, tuple[int, int, float]] = {}  # image: distance, video, timestamp
    for video_index, video in enumerate(videos):
        with open(video.directory / HASHES_NAME, 'rb') as file:
            while len(records := np.fromfile(file, HASH_RECORD, HASH_BATCH_SIZE)):
                pairs = hash_index.find_pairs(records['hash'], MAX_SOURCE_DISTANCE)
                pairs = pairs[np.argsort(pairs[:, 2], kind='stable')]
                _, best_rows = np.unique(pairs[:, 1], return_index=True)
                for row, image, distance in pairs[best_rows].tolist():
                    match = (distance, video_index, records['timestamp'][row])
                    matches[image] = min(match, matches.get(image, match))
    masks = [np.zeros(len(video.timestamps), bool) for video in videos]
    for _, index, timestamp in matches.values():
        masks[index] |= np.abs(videos[index].timestamps - timestamp) <= EXCLUSION_SECONDS
    return masks
