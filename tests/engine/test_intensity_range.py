import runpy

import numpy as np
import pytest
import torch
from PIL import Image

import mmssod
from mmssod.apis.evaluate import evaluate_detector
from mmssod.apis.train import train_detector
from mmssod.cli import main
from mmssod.data.images import read_image
from mmssod.datasets import inference_dataset, view_dataset
from mmssod.engine import inputs
from mmssod.errors import UserError


@pytest.fixture
def thermal_root(shapes_copy):
    """The generated dataset as 16-bit PNG content with values from 7400 to 7463."""
    for path in shapes_copy.rglob('*.jpg'):
        samples = np.asarray(Image.open(path).convert('L'), np.uint16) // 4 + 7400
        Image.fromarray(samples).save(path, 'PNG')
    return shapes_copy


@pytest.fixture
def record_ranges(monkeypatch):
    """Return a function that calls `action` and returns the ranges of the model's inputs."""

    def record_ranges(action, *args):
        ranges = set()

        def read_and_record(path, intensity_range):
            ranges.add(intensity_range)
            return read_image(path, intensity_range)

        for module in (inference_dataset, view_dataset, inputs):
            monkeypatch.setattr(module, 'read_image', read_and_record)
        action(*args)
        return ranges

    return record_ranges


def test_default_range_stretches_thermal_images(thermal_root):
    assert np.ptp(read_image(thermal_root / 'val/0000.jpg')) == 255


@pytest.mark.parametrize('configured', [None, (7000, 8000)])
def test_training_prediction_and_export_share_the_range(
    configured, make_config, thermal_root, record_ranges, tmp_path
):
    expected, image = configured or 'image', thermal_root / 'val/0000.jpg'
    cfg = make_config(root=thermal_root, data__intensity_range=configured, train_cfg__max_iters=1)
    assert record_ranges(train_detector, cfg) == {expected}
    detector, model = mmssod.load(cfg.work_dir), tmp_path / 'model'
    assert record_ranges(detector, image) == {expected}
    for decoded in (Image.open(image), np.asarray(Image.open(image))):
        np.testing.assert_allclose(detector(decoded, 0).boxes, detector(image, 0).boxes, atol=0.01)

    assert main(['export', cfg.work_dir, '-o', str(model)]) == 0
    exported_pixels = runpy.run_path(model / 'decoding.py')['read_image'](image)
    np.testing.assert_array_equal(exported_pixels, read_image(image, expected))
    reloaded = mmssod.load(model / 'weights.pth', config=model / 'config.py')
    assert record_ranges(reloaded, image) == {expected}


def test_checkpoint_without_a_stored_range_keeps_dtype(make_config, thermal_root, record_ranges):
    cfg = make_config(root=thermal_root, train_cfg__max_iters=1)
    train_detector(cfg)
    content = torch.load(checkpoint := f'{cfg.work_dir}/iter_1.pth')
    del content['meta']['intensity_range']  # as version 0.1.0 wrote it
    torch.save(content, checkpoint)

    assert record_ranges(
        evaluate_detector, make_config(name='test', root=thermal_root), checkpoint
    ) == {'dtype'}
    resumed = make_config(root=thermal_root, train_cfg__max_iters=2, resume=True)
    assert record_ranges(train_detector, resumed) == {'dtype'}
    detector = mmssod.load(f'{cfg.work_dir}/iter_2.pth')
    assert record_ranges(detector, thermal_root / 'val/0000.jpg') == {'dtype'}
    with pytest.raises(UserError, match="trained with 'dtype'"):
        evaluate_detector(
            make_config(name='test', root=thermal_root, data__intensity_range='image'), checkpoint
        )
