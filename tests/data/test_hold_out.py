import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mmssod.data import fingerprints, hash_index, load
from mmssod.data.hash_index import HashIndex
from mmssod.data.hold_out import HoldOut, RecordedSplit
from mmssod.data.load import load_data
from mmssod.errors import UserError
from tests.synthetic_images import (
    make_scene,
    save_image,
    write_annotations,
    write_clip,
    write_distinct_images,
)


def load_split(root, paths, **section):
    data = load_data(dict(labeled=write_annotations(root / 'labels.json', paths), **section))
    return data, set(map(Path, data.val.paths))


def write_copies(path, directory):
    """Write a re-encoded, a resized and an EXIF-rotated copy."""
    with Image.open(path) as image:
        exif = Image.Exif()
        exif[0x0112] = 6
        rotated = image.transpose(Image.Transpose.ROTATE_90)
        return [
            save_image(image, directory / f'{path.stem}_encoded.jpg', quality=40),
            save_image(image.resize((64, 48)), directory / f'{path.stem}_resized.png'),
            save_image(rotated, directory / f'{path.stem}_rotated.jpg', exif=exif),
        ]


def test_hold_out_is_independent_of_other_images_sources_and_location(tmp_path):
    root = tmp_path / 'project'
    first_paths, second_paths = (
        write_distinct_images(root / 'images' / name, 100) for name in ('jan', 'feb')
    )
    data, val = load_split(root, first_paths)
    assert 10 <= len(val) <= 30 and len(data.labeled) == 100 - len(val)
    _, combined_val = load_split(root, second_paths + first_paths)
    assert combined_val & set(first_paths) == val
    assert load_split(root, first_paths[::2])[1] == val & set(first_paths[::2])
    assert load_split(root, first_paths, hold_out=dict(seed=1))[1] != val
    write_annotations(root / 'a.json', first_paths)
    write_annotations(root / 'b.json', second_paths)
    moved = root.rename(tmp_path / 'moved')
    data = load_data(dict(root=moved, labeled=[dict(path='a.json'), dict(path='b.json')]))
    assert {root / Path(path).relative_to(moved) for path in data.val.paths} == combined_val


def test_hold_out_groups_copies_with_original(tmp_path):
    originals = write_distinct_images(tmp_path / 'photos', 40)
    _, val = load_split(tmp_path, originals)
    copies = {path: write_copies(path, tmp_path / 'copies')[:2] for path in originals}
    data, actual = load_split(tmp_path, originals + [c for item in copies.values() for c in item])
    assert actual == val | {copy for path in val for copy in copies[path]}
    assert len(data.labeled) + len(data.val) == 120


@pytest.mark.parametrize('layout', ['directories', 'prefixes', 'numbers'])
def test_clips_are_held_out_whole(tmp_path, layout):
    clips = [
        write_clip(tmp_path / f'clip{index}', '', 12)
        if layout == 'directories'
        else write_clip(tmp_path / 'frames', f'clip{index}_', 12)
        for index in range(10)
    ]
    if layout == 'numbers':
        numbers = iter(range(120))
        clips = [[f.rename(f.with_stem(f'{next(numbers):06}')) for f in clip] for clip in clips]
    _, val = load_split(tmp_path, [frame for clip in clips for frame in clip])
    assert {len(val & set(clip)) for clip in clips} == {0, 12}


def test_clips_of_a_moving_object_are_held_out_whole(tmp_path):
    clips = [[] for _ in range(10)]
    for number, clip in enumerate(clips):
        for index in range(6):
            image = make_scene(f'background{number}')
            image.paste(make_scene('object', (24, 24)), (14 * index, 24))
            clip.append(save_image(image, tmp_path / 'frames' / f'{number}_{index}.jpg'))
    _, val = load_split(tmp_path, [frame for clip in clips for frame in clip])
    assert {len(val & set(clip)) for clip in clips} == {0, 6}


def test_single_clip_is_split_once_and_reported(tmp_path):
    frames = write_clip(tmp_path / 'frames', 'frame_', 50)
    data, val = load_split(tmp_path, frames)
    assert val == set(frames[40:])
    assert any('show one scene' in problem.message for problem in data.problems)


@pytest.mark.parametrize('seed', range(8))
def test_hold_out_of_tiny_set_is_nonempty_and_keeps_every_class_in_training(tmp_path, seed):
    paths = write_distinct_images(tmp_path / 'photos', 3)
    cats = write_annotations(tmp_path / 'cats.json', paths[:2])
    dogs = write_annotations(tmp_path / 'dogs.json', paths[2:], 'dog')
    data = load_data(dict(labeled=[cats, dogs], hold_out=dict(seed=seed)))
    assert (data.labeled.labels.tolist(), data.val.labels.tolist()) == ([0, 1], [0])


@pytest.mark.parametrize('version', [1, 2])
def test_hold_out_rejects_single_image(tmp_path, version):
    with pytest.raises(UserError, match='label more'):
        load_split(tmp_path, write_distinct_images(tmp_path / 'photos', 1), split_version=version)


@pytest.mark.parametrize('is_deferred', [False, True])
def test_val_near_duplicates_are_excluded_from_unlabeled_set(tmp_path, monkeypatch, is_deferred):
    paths = write_distinct_images(tmp_path / 'photos', 30)
    _, val = load_split(tmp_path, paths)
    copies = {path: write_copies(path, tmp_path / 'pool') for path in paths}
    if is_deferred:
        monkeypatch.setattr(load, 'MAX_EAGER_BYTES', 0)
    data, _ = load_split(tmp_path, paths, unlabeled=dict(pool=dict(path=tmp_path / 'pool')))
    usable = list(data.unlabeled.paths)
    if is_deferred:
        index = pickle.loads(pickle.dumps(data.val_index))
        usable = [path for path in usable if index.find_original(path) is None]
    assert set(map(Path, usable)) == {copy for path in set(paths) - val for copy in copies[path]}


def test_fixed_camera_keeps_its_distinct_images(tmp_path):
    paths = []
    for index in range(40):
        image, x, y = make_scene('background'), index % 8 * 11, index // 8 * 13
        image.paste('white', (x, y, x + 6, y + 6))
        image.paste('black', (x, y, x + 6, y + 3))
        paths.append(save_image(image, tmp_path / f'part{index // 20}' / f'{index}.png'))
    shutil.copy(paths[19], tmp_path / 'part1' / 'copy.png')
    data, _ = load_split(tmp_path, paths[:20], unlabeled=dict(a=dict(path=tmp_path / 'part1')))
    assert (len(data.labeled), len(data.val)) == (16, 4)
    assert set(map(Path, data.unlabeled.paths)) == set(paths[20:])


def test_neu_det_loses_no_image_and_follows_the_hash_rule(shared_data):
    data = load_data(dict(labeled=dict(path=shared_data / 'neu-det')))
    assert len(data.labeled) + len(data.val) == 1800 and 320 < len(data.val) < 400
    assert [problem for problem in data.problems if not problem.file] == []


def test_hash_index_finds_close_hashes_and_bounds_the_candidates():
    random = np.random.RandomState(0)
    hashes = random.randint(0, 256, (3000, 32), np.uint8)
    queries = hashes ^ np.packbits(random.rand(3000, 256) < 0.04, axis=1)
    pairs = HashIndex(hashes).find_pairs(queries, 48)
    assert pairs[:, 0].tolist() == pairs[:, 1].tolist() == list(range(3000))
    equal = np.repeat(hashes[:1], 3000, axis=0)
    assert len(HashIndex(equal).find_pairs(equal, 0)) == 3000 * hash_index.MAX_BUCKET_SIZE


def test_cache_skips_only_unchanged_files(tmp_path, monkeypatch):
    monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path / 'cache'))
    monkeypatch.setattr(fingerprints, 'MIN_CACHED_BYTES', 0)
    paths = list(map(str, write_distinct_images(tmp_path / 'photos', 3)))
    before = fingerprints.compute_fingerprints(paths)
    shutil.copy(paths[0], paths[1])
    decoded, compute = [], fingerprints.compute_fingerprint
    monkeypatch.setattr(
        fingerprints, 'compute_fingerprint', lambda path: decoded.append(path) or compute(path)
    )
    assert fingerprints.compute_fingerprints(paths).tobytes() == before[[0, 0, 2]].tobytes()
    assert decoded == [paths[1]]


def load_sources(root, *sources):
    labeled = [write_annotations(root / f'{n}.json', paths) for n, paths in enumerate(sources)]
    return set(map(Path, load_data(dict(labeled=labeled)).val.paths))


@pytest.mark.parametrize('size', [(96, 72), (160, 160)])
def test_copies_in_later_source_preserve_group_assignment(tmp_path, size):
    originals = write_distinct_images(tmp_path / 'photos', 40)
    val = load_sources(tmp_path, originals)
    copies = [
        save_image(Image.open(path).resize(size), tmp_path / 'copies' / path.name, quality=60)
        for path in originals
    ]
    relabeled = shutil.copytree(tmp_path / 'photos', tmp_path / 'relabeled')
    expected = sorted(2 * [path.name for path in val])
    for later_sources in [copies], [copies, list(relabeled.iterdir())]:
        actual = load_sources(tmp_path, originals, *later_sources)
        assert sorted(path.name for path in actual) == expected


def test_copies_in_same_source_preserve_hold_out_fraction(tmp_path):
    paths = [
        save_image(make_scene(str(index)), tmp_path / f'{quality}/{index}.jpg', quality=quality)
        for index in range(60)
        for quality in (60, 70, 80, 90)
    ]
    assert len(load_sources(tmp_path, paths)) / len(paths) < 0.35


@pytest.mark.parametrize('subset', [slice(4), slice(None, None, 2)])
def test_added_frames_preserve_clip_assignment(tmp_path, subset):
    clips = [write_clip(tmp_path / f'clip{index}', '', 12, shift=3) for index in range(30)]
    before, after = (
        {path.parent for path in load_sources(tmp_path, [f for c in clips for f in c[frames]])}
        for frames in (subset, slice(None))
    )
    assert before == after


def test_version_2_checkpoint_keeps_its_split_without_recording_withheld_images(tmp_path):
    frames = [frame for index in range(30) for frame in write_clip(tmp_path / f'c{index}', '', 4)]
    section = dict(
        labeled=write_annotations(tmp_path / 'labels.json', frames),
        split=dict(type='Percent', percent=10),
    )
    stored = load_data(dict(section, split_version=2))
    # As mmssod 0.2.0 selects them.
    assert sorted({Path(path).parent.name for path in stored.val.paths}) == ['c13', 'c24', 'c6']
    keys = (stored.fingerprints[part]['digest'] for part in ('labeled', 'val'))
    resumed = load_data(section, recorded=RecordedSplit(*keys, HoldOut()))
    assert list(resumed.val.paths) == list(stored.val.paths) != list(load_data(section).val.paths)
    assert list(resumed.labeled.paths) == list(stored.labeled.paths)


@pytest.mark.parametrize('count', [2, 5, 10])
def test_near_duplicates_of_one_image_are_split_and_reported(tmp_path, count):
    paths = [
        save_image(
            make_scene('scene').point(lambda value, offset=index: value + offset),
            tmp_path / f'{"a" * (index + 1)}.png',
        )
        for index in range(count)
    ]
    data, val = load_split(tmp_path, paths)
    assert 0 < len(val) == count - len(data.labeled) < count
    assert any('show one scene' in problem.message for problem in data.problems)


@pytest.mark.parametrize(
    'layout',
    ['{month}/c{clip}/{frame}', '{month}/c{clip}/images/{frame}', '{month}/{clip}_{frame}'],
)
def test_clips_in_two_directories_are_held_out_whole(tmp_path, layout):
    clips = [[] for _ in range(15)]
    for number, clip in enumerate(clips):
        for index, frame in enumerate(write_clip(tmp_path / f'clip{number}', '', 8)):
            name = layout.format(month='jan' if index < 4 else 'feb', clip=number, frame=2 * index)
            (path := tmp_path / f'{name}.jpg').parent.mkdir(parents=True, exist_ok=True)
            clip.append(frame.rename(path))
    val = load_sources(tmp_path, [frame for clip in clips for frame in clip])
    assert {len(val & set(clip)) for clip in clips} == {0, 8}


def test_roboflow_augmentations_are_grouped_with_original(tmp_path):
    paths = []
    for index, path in enumerate(write_distinct_images(tmp_path / 'originals', 30)):
        with Image.open(path) as image:
            for angle in (0, 180):
                name = f'{path.stem}_jpg.rf.{index * 1000 + angle:032x}.jpg'
                paths.append(save_image(image.rotate(angle), tmp_path / 'train' / name))
    _, val = load_split(tmp_path, paths)
    assert len(val) == 2 * len({path.name.partition('.rf.')[0] for path in val}) > 2
