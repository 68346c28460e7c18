import pickle
import shutil

import numpy as np
from PIL import Image

from mmssod.data import duplicates
from mmssod.data.duplicates import ExactDuplicateIndex


def write_bitmap(path, seed):
    """Write a random BMP; all have the same file size."""
    Image.fromarray(np.random.RandomState(seed).randint(0, 255, (40, 40, 3), np.uint8)).save(path)
    return str(path)


def test_exact_index_matches_only_identical_bytes(tmp_path):
    originals = [write_bitmap(tmp_path / f'{seed}.bmp', seed) for seed in range(3)]
    missing = str(tmp_path / 'missing.bmp')
    index = pickle.loads(pickle.dumps(ExactDuplicateIndex([*originals, missing])))
    modified = bytearray((tmp_path / '1.bmp').read_bytes())
    modified[-1] ^= 1
    (tmp_path / 'almost.bmp').write_bytes(modified)
    assert index.find_original(str(tmp_path / 'almost.bmp')) is None
    assert index.find_original(str(shutil.copy(originals[1], tmp_path / 'x.bmp'))) == originals[1]
    assert index.find_original(write_bitmap(tmp_path / 'other.bmp', 9)) is None
    assert index.find_original(missing) == missing
    assert index.find_original(str(tmp_path / 'also missing.bmp')) is None


def test_exact_index_skips_full_hash_if_sample_differs(tmp_path, monkeypatch):
    paths = [write_bitmap(tmp_path / f'{seed}.bmp', seed) for seed in range(10)]
    hashed_paths = []
    monkeypatch.setattr(duplicates, 'compute_file_digest', hashed_paths.append)
    index = ExactDuplicateIndex(paths[:5])
    assert [index.find_original(path) for path in paths[5:]] == [None] * 5
    assert hashed_paths == []


def test_exact_index_ignores_blank_images(tmp_path):
    paths = [str(tmp_path / name) for name in ('a.jpg', 'b.jpg')]
    for path in paths:
        Image.new('RGB', (30, 20), 'gray').save(path)
    assert [ExactDuplicateIndex(paths[:1]).find_original(path) for path in paths] == [
        paths[0],
        None,
    ]
