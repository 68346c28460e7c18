import threading
import time
import tracemalloc

import av
import cv2
import numpy as np
import pytest

from mmssod.data import video
from mmssod.data.frame_sampling import sample_frames
from mmssod.data.video import UnreadableVideoError, VideoFrame, VideoReader, VideoWriter
from tests.synthetic_videos import make_panning_frames, make_texture, write_video

MILLISECONDS = [0, 40, 80, 500, 520, 1900, 2000, 2033]


def compute_mean_error(first, second):
    assert first.shape == second.shape
    return cv2.absdiff(first, second).mean()


@pytest.mark.parametrize(
    ('name', 'codec'),
    [
        ('12:30 é.mp4', 'libx264'),
        ('a.mkv', 'libx264'),
        ('a.ts', 'libx264'),
        ('a.avi', 'mpeg4'),
        ('a.webm', 'libvpx-vp9'),
    ],
)
def test_reader_yields_indices_timestamps_and_pixels(tmp_path, monkeypatch, name, codec):
    images = make_panning_frames(20)
    write_video(tmp_path / name, images, codec=codec)
    monkeypatch.chdir(tmp_path)
    reader = VideoReader(name, stride=3)
    frames = list(reader)
    assert [frame.index for frame in frames] == list(range(0, 20, 3))
    assert [frame.timestamp for frame in frames] == pytest.approx(np.arange(0, 20, 3) / 10)
    assert all(compute_mean_error(frame.image, images[frame.index]) < 20 for frame in frames)
    assert (reader.frame_rate, reader.frame_count, reader.warning) == (10, 20, None)


def test_raw_stream_gets_increasing_timestamps(tmp_path):
    reader = VideoReader(write_video(tmp_path / 'a.h264', make_panning_frames(12)))
    timestamps = [frame.timestamp for frame in reader]
    assert timestamps == pytest.approx(np.arange(12) / reader.frame_rate)
    assert reader.warning is None


@pytest.mark.parametrize('name', ['a.mp4', 'a.mkv'])
def test_reader_keeps_variable_frame_rate(tmp_path, name):
    shifted = [value + 700 for value in MILLISECONDS]
    reader = VideoReader(write_video(tmp_path / name, make_panning_frames(8), 25, shifted))
    assert [frame.timestamp * 1000 for frame in reader] == pytest.approx(MILLISECONDS)
    assert reader.warning is None


@pytest.mark.parametrize('hflip', [False, True])
@pytest.mark.parametrize('rotation', [0, 90, 180, 270])
def test_reader_applies_display_matrix(tmp_path, rotation, hflip):
    image = make_texture(0)
    path = write_video(tmp_path / 'a.mov', [image] * 3, rotation=rotation, hflip=hflip)
    expected = np.rot90(image, rotation // 90)[:, :: -1 if hflip else 1]
    for frame in VideoReader(path):
        assert compute_mean_error(frame.image, expected.copy()) < 12
        assert frame.image.flags.c_contiguous


@pytest.mark.parametrize(
    ('name', 'options'),
    [('a.mp4', dict(movflags='faststart')), ('a.mkv', {}), ('a.avi', dict(codec='mpeg4'))],
)
def test_truncated_file_yields_decodable_frames_and_a_problem(tmp_path, name, options):
    path = write_video(tmp_path / name, [make_texture(seed) for seed in range(40)], **options)
    size = path.stat().st_size * 2 // 3
    with av.open(str(path)) as container:
        expected_count = sum(
            packet.pos + packet.size <= size for packet in container.demux() if packet.size
        )
    path.write_bytes(path.read_bytes()[:size])
    reader = VideoReader(path)
    assert len(list(reader)) == expected_count
    assert f'truncated or corrupt; using the {expected_count} frame' in reader.warning.message


def test_corrupt_packet_does_not_end_decoding(tmp_path):
    path = write_video(tmp_path / 'a.mp4', [make_texture(seed) for seed in range(40)])
    with av.open(str(path)) as container:
        position = list(container.demux())[20].pos
    with open(path, 'r+b') as file:
        file.seek(position)
        file.write(b'\xff' * 16)
    reader = VideoReader(path)
    assert list(reader)[-1].timestamp == pytest.approx(3.9)
    assert 'corrupt' in reader.warning.message


@pytest.mark.parametrize('content', [None, b'', b'not a video'])
def test_unreadable_file_is_named_in_the_error(tmp_path, content):
    if content is not None:
        (tmp_path / 'a.mp4').write_bytes(content)
    with pytest.raises(UnreadableVideoError, match=r'a\.mp4 cannot be read as a video'):
        list(VideoReader(tmp_path / 'a.mp4'))


def test_mp4_without_index_is_reported_as_truncated(tmp_path):
    path = write_video(tmp_path / 'a.mp4', [make_texture(seed) for seed in range(20)])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UnreadableVideoError, match='cut off before its index'):
        VideoReader(path)


def test_decoding_runs_ahead_by_prefetch_count_and_stops_on_close(tmp_path, monkeypatch):
    threads = []

    def record_thread(image, matrix):
        threads.append(threading.current_thread())
        return image

    monkeypatch.setattr(video, '_apply_display_matrix', record_thread)
    path = write_video(tmp_path / 'a.mp4', make_panning_frames(30))
    frames = iter(VideoReader(path, prefetch_count=4))
    next(frames)
    deadline = time.monotonic() + 30
    while len(threads) < 5 and time.monotonic() < deadline:
        time.sleep(0.01)
    frames.close()
    assert len(threads) == 5
    assert not any(thread.is_alive() for thread in threads)


def test_sampling_memory_is_independent_of_video_length(tmp_path):
    peaks = []
    for count in (100, 600):
        reader = VideoReader(write_video(tmp_path / f'{count}.mp4', make_panning_frames(count)))
        tracemalloc.start()
        assert sum(1 for _ in sample_frames(reader, 0.1)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 100_000


def test_writer_keeps_timestamps_and_colors(tmp_path):
    images = [image[:63, :95] for image in make_panning_frames(8)]
    with VideoWriter(tmp_path / 'a.mp4', 29.97) as writer:
        for image, milliseconds in zip(images, MILLISECONDS):
            writer.write(image, milliseconds / 1000)
    with av.open(str(tmp_path / 'a.mp4')) as container:
        frames = list(container.decode(video=0))
    assert [frame.time * 1000 for frame in frames] == pytest.approx(MILLISECONDS)
    for frame, image in zip(frames, images, strict=True):
        assert compute_mean_error(frame.to_ndarray(format='bgr24')[:63, :95], image) < 10


def test_sampler_follows_timestamps():
    frames = [
        VideoFrame(index, value / 1000, make_texture(index))
        for index, value in enumerate(MILLISECONDS)
    ]
    assert [frame.index for frame in sample_frames(frames, 0.5)] == [0, 3, 5, 6]


def test_sampler_drops_near_duplicates_and_keeps_small_moving_object():
    random, frames = np.random.default_rng(0), []
    for index in range(12):
        image = make_texture(0, 640, 360) // 2 + random.integers(0, 20, (360, 640, 3), np.uint8)
        if index in (4, 5, 6):
            image[100:108, 20 * index : 20 * index + 8] = 255
        frames.append(VideoFrame(index, float(index), image))
    assert [frame.index for frame in sample_frames(frames)] == [0, 4, 5, 6]
