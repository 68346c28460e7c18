import numpy as np
import torch

from mmssod.models import Refiner
from mmssod.models.component import DetectorInfo
from mmssod.models.refiners.cache import FeatureCache


class CountingRefiner(Refiner):
    def __init__(self, key='a'):
        super().__init__()
        self.key, self.call_count = key, 0
        self.setup(DetectorInfo(1, None))

    def get_cache_key(self):
        return self.key

    def encode(self, image):
        self.call_count += 1
        return {'values': torch.full((500,), image.mean() / 7)}


def make_image(value):
    return np.full((4, 4, 3), value, np.uint8)


def test_cache_hit_equals_miss_and_depends_on_image_and_encoder(tmp_path):
    refiner, other = CountingRefiner(), CountingRefiner('b')
    miss, hit = (FeatureCache(tmp_path, 1e6).get_features(refiner, make_image(1)) for _ in range(2))
    assert refiner.call_count == 1 and torch.equal(miss['values'], hit['values'])
    cache = FeatureCache(tmp_path, 1e6)
    cache.get_features(refiner, make_image(2))
    cache.get_features(other, make_image(1))
    assert (refiner.call_count, other.call_count) == (2, 1)


def test_truncated_entry_is_recomputed(tmp_path):
    refiner, cache = CountingRefiner(), FeatureCache(tmp_path, 1e6)
    expected = cache.get_features(refiner, make_image(1))
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert torch.equal(cache.get_features(refiner, make_image(1))['values'], expected['values'])


def test_eviction_enforces_size_limit_and_preserves_other_files(tmp_path):
    (tmp_path / 'model.safetensors').write_bytes(b'')
    for first in (0, 20):
        cache, refiner = FeatureCache(tmp_path, 9000), CountingRefiner()
        for value in [*range(first, first + 20), first]:
            cache.get_features(refiner, make_image(value))
        assert refiner.call_count == 20
        assert 6000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 9000
    assert (tmp_path / 'model.safetensors').exists()


def test_read_only_cache_over_its_limit_still_serves_hits(tmp_path, monkeypatch):
    def deny_write(*args, **kwargs):
        raise PermissionError

    refiner = CountingRefiner()
    FeatureCache(tmp_path, 1e6).get_features(refiner, make_image(1))
    monkeypatch.setattr('os.utime', deny_write)
    monkeypatch.setattr('os.unlink', deny_write)
    FeatureCache(tmp_path, 1).get_features(refiner, make_image(1))
    assert refiner.call_count == 1
