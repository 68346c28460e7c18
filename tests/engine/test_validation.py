import json

import numpy as np
import pytest
from PIL import Image

from mmssod.apis.train import train_detector
from mmssod.cli import main
from mmssod.data.load import load_data
from mmssod.engine.inference import detect_files
from tests.tiny import make_tiny_config, make_tiny_model


@pytest.fixture(scope='module')
def run(shapes, tmp_path_factory):
    directory = tmp_path_factory.mktemp('scored')
    cfg = make_tiny_config(
        'combined',
        shapes,
        directory / 'run',
        train_cfg__max_iters=60,
        model__burn_in=58,
        optim_wrapper__optimizer__lr=3e-3,
    )
    cfg.dump(directory / 'config.py')
    return directory, train_detector(cfg)


def test_test_command_reproduces_scores_draws_and_benchmarks(run, tmp_path, shapes):
    directory, training_metrics = run
    arguments = [directory / 'config.py', directory / 'run/iter_60.pth', '--work-dir', tmp_path]
    options = ['--models', 'both', '--show-dir', 'drawn', '--benchmark']
    assert main(['test', *map(str, arguments), *options]) == 0

    metrics = json.loads((tmp_path / 'metrics.json').read_text())
    assert metrics['AP50'] > 0
    assert metrics['all'] == training_metrics['all']
    assert [scores['model'] for scores in metrics['all']] == ['teacher', 'student']
    assert all(value > 0 for value in metrics['speed'].values())
    for role in ('teacher', 'student'):
        for original in (shapes / 'val').iterdir():
            visualization = Image.open(tmp_path / 'drawn' / role / original.name)
            assert visualization.size == Image.open(original).size


def test_detections_are_independent_of_batch_size(shapes):
    cfg = make_tiny_config('ocl_rupl', shapes)
    model, paths = make_tiny_model(cfg).eval(), load_data(cfg.data).unlabeled.paths
    unbatched, batched = (
        {
            image.index: image.detections['teacher']
            for image in detect_files(model, paths, (100, 100), ['teacher'], batch_size=size)
        }
        for size in (1, 7)
    )
    assert sorted(batched) == list(range(len(paths)))
    for index, boxes in unbatched.items():
        assert boxes.sigmas.shape == (5, 4)
        np.testing.assert_allclose(batched[index].boxes, boxes.boxes, atol=1e-2)
