import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import pytest

from mmssod.data import frame_cache
from mmssod.data.formats import read_unlabeled
from mmssod.data.frame_cache import VideoOptions, extract_frames
from mmssod.data.load import load_data
from mmssod.errors import UserError
from mmssod.utils.cache_directory import CacheDirectory
from tests.synthetic_videos import make_panning_frames, make_texture, write_video


@pytest.fixture(autouse=True)
def cache_path(tmp_path, monkeypatch):
    monkeypatch.setattr(frame_cache, 'user_cache_path', lambda name: tmp_path / 'cache')
    return tmp_path / 'cache' / 'frames'


def write_clip(path, count=40, seed=0):
    return str(write_video(path, make_panning_frames(count, seed, step=8)))


def read_frames(video):
    return {Path(path).name: Path(path).read_bytes() for path in video.frame_paths}


def write_coco(path, images):
    records, boxes = [], []
    for index, image in enumerate(images):
        name = f'{path.stem}{index}.jpg'
        cv2.imwrite(str(path.parent / name), image)
        records.append(dict(id=index, file_name=name, width=image.shape[1], height=image.shape[0]))
        boxes.append(dict(id=index, image_id=index, category_id=1, bbox=[1, 1, 20, 20]))
    categories = [dict(id=1, name='a')]
    path.write_text(json.dumps(dict(images=records, annotations=boxes, categories=categories)))
    return dict(path=str(path))


def make_section(root, source, val_images=None, labeled_images=None):
    return dict(
        labeled=write_coco(root / 'train.json', labeled_images or [make_texture(100)]),
        val=write_coco(root / 'val.json', val_images or [make_texture(101)]),
        unlabeled=dict(clips=dict(path=str(source))),
    )


def list_names(images):
    return [os.path.basename(path) for path in images.paths]


def test_directory_yields_images_and_frames_and_reports_corrupt_videos(tmp_path):
    write_clip(tmp_path / 'pool' / 'day' / 'clip.MP4', 12)
    write_video(tmp_path / 'pool' / 'still.mkv', [make_texture(7)] * 30)
    cv2.imwrite(str(tmp_path / 'pool' / 'photo.jpg'), make_texture(8))
    (tmp_path / 'pool' / 'broken.mp4').write_text('text')
    data = load_data(make_section(tmp_path, tmp_path / 'pool'))
    frames = [f'clip_{index:06}.jpg' for index in (0, 5, 10)]
    assert list_names(data.unlabeled) == ['photo.jpg', 'still_000000.jpg', *frames]
    assert [Path(problem.file).name for problem in data.problems] == ['broken.mp4']
    with pytest.raises(UserError, match=r'no readable image or video.*broken\.mp4'):
        load_data(make_section(tmp_path, tmp_path / 'pool' / 'broken.mp4'))


def test_list_names_videos(tmp_path):
    path = write_clip(tmp_path / 'clips' / 'a.mp4', 2)
    (tmp_path / 'list.txt').write_text('clips/a.mp4\n')
    videos = []
    assert len(read_unlabeled(tmp_path / 'list.txt', videos=videos)) == 0
    assert videos == [path]
    with pytest.raises(UserError, match='no images in'):
        read_unlabeled(path)


def test_frames_around_a_validation_image_are_excluded(tmp_path):
    images = make_panning_frames(100, step=8)
    path = write_video(tmp_path / 'clip.mp4', images)
    # Frame 52 is not sampled, and resembles no sampled frame.
    data = load_data(make_section(tmp_path, path, [cv2.resize(images[52], (192, 128))]))
    expected = [index for index in range(0, 100, 5) if abs(index - 52) > 20]
    assert list_names(data.unlabeled) == [f'clip_{index:06}.jpg' for index in expected]
    assert '8 of 20 sampled frames' in data.problems[0].message


def test_fixed_camera_keeps_frames_of_other_clips(tmp_path):
    def draw_object(position):
        image = make_texture(0, 320, 240) // 2
        return cv2.rectangle(image, position, (position[0] + 14, position[1] + 14), (255,) * 3, -1)

    for row in range(3):
        images = [draw_object((10 + 10 * index, 40 + 60 * row)) for index in range(15)]
        write_video(tmp_path / 'pool' / f'{row}.mp4', images)
    section = make_section(tmp_path, tmp_path / 'pool', [images[5]], [draw_object((280, 10))])
    names = list_names(load_data(section).unlabeled)
    assert names == [f'{row}_{index:06}.jpg' for row in (0, 1) for index in (0, 5, 10)]


def test_cached_frames_are_reused_until_the_video_changes(tmp_path, monkeypatch):
    paths = [write_clip(tmp_path / 'a.mp4'), write_clip(tmp_path / 'b.mp4', 200)]
    extracted, write_entry = [], frame_cache._write_entry
    monkeypatch.setattr(
        frame_cache, '_write_entry', lambda *args: extracted.append(args[0]) or write_entry(*args)
    )
    with ThreadPoolExecutor(2) as executor:
        (first,), (second,) = (
            videos for videos, _ in executor.map(extract_frames, [paths[:1]] * 2)
        )
    assert first.frame_paths == second.frame_paths == extract_frames(paths)[0][0].frame_paths
    assert extracted == paths
    original = read_frames(first)
    write_clip(tmp_path / 'a.mp4', seed=1)
    assert read_frames(extract_frames(paths)[0][0]) != original
    assert read_frames(first) == original  # A running training still reads these.


@pytest.mark.parametrize('cache_size_gb', [10, 0.0006])
def test_frames_are_identical_after_eviction_or_corruption(tmp_path, cache_size_gb):
    paths, options = [write_clip(tmp_path / 'a.mp4')], VideoOptions(cache_size_gb=cache_size_gb)
    (video,), _ = extract_frames(paths, options)
    expected = read_frames(video)
    Path(video.frame_paths[1]).write_bytes(b'')
    assert read_frames(extract_frames(paths, options)[0][0]) == expected
    shutil.rmtree(video.directory)
    extract_frames(paths)  # A complete entry must not replace a subsampled one.
    assert read_frames(extract_frames(paths, options)[0][0]) == expected


def test_long_videos_are_subsampled_uniformly_to_size_limit(tmp_path, cache_path, monkeypatch):
    monkeypatch.setattr(frame_cache, 'MIN_FRAME_BYTES', 0)
    paths = [write_clip(tmp_path / 'a.mp4', 300), write_clip(tmp_path / 'b.mp4', 100, seed=1)]
    videos, problems = extract_frames(paths, VideoOptions(0.1, cache_size_gb=0.0002))
    assert 50_000 < sum(path.stat().st_size for path in cache_path.rglob('*.jpg')) <= 200_000
    for video, problem, count in zip(videos, problems, (300, 100), strict=True):
        stride = video.frame_indices[1]
        assert video.frame_indices.tolist() == list(range(0, count, stride))
        assert f'1 in {stride} sampled frames' in problem.message


def test_eviction_skips_entries_pinned_by_live_processes(cache_path):
    cache = CacheDirectory(cache_path)
    names = [f'{index:064}-complete' for index in range(4)] + ['unrelated']
    for index, name in enumerate(names):
        (cache_path / name).mkdir()
        (cache_path / name / 'frame.jpg').write_bytes(bytes(100))
        os.utime(cache_path / name, (index, index))
    code = (
        'import sys, pathlib; from mmssod.utils.cache_directory import CacheDirectory; '
        'cache = CacheDirectory(pathlib.Path(sys.argv[1])); cache.pin_entries(sys.argv[2:]); '
        'print(flush=True); input()'
    )
    command = [sys.executable, '-c', code, cache_path, names[0]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        cache.evict_entries(200)
        process.kill()
    assert [(cache_path / name).exists() for name in names] == [True, False, False, True, True]
    cache.evict_entries(100)
    assert [(cache_path / name).exists() for name in names] == [False, False, False, True, True]
