import json
import logging
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from unittest.mock import Mock

import cv2
import matplotlib
import numpy as np
import pytest
import torch
from mmengine.logging import MMLogger

import mmssod
from mmssod.engine.checkpoint.resume import format_config_source
from mmssod.engine.hooks import EMATeacherHook
from mmssod.engine.runner.runner import SemiRunner
from mmssod.errors import Interrupted, UserError
from mmssod.utils import memory
from tests.runs import make_run
from tests.synthetic_images import write_annotations
from tests.synthetic_videos import make_texture
from tests.tiny import make_tiny_config

pytestmark = pytest.mark.slow


def get_process_state():
    return dict(
        python_generator=random.getstate(),
        numpy_generator=str(np.random.get_state()),
        torch_generator=torch.get_rng_state().tolist(),
        threads=(torch.get_num_threads(), cv2.getNumThreads()),
        determinism=(torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark),
        handlers=list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))),
        logging=(logging.root.level, list(logging.root.handlers), list(MMLogger._instance_dict)),
        file_limit=resource.getrlimit(resource.RLIMIT_NOFILE),
        paths=(os.getcwd(), list(sys.path)),
        backend=matplotlib.get_backend(auto_select=False),
    )


def interrupt_process(*args, **kwargs):
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def config(shapes, tmp_path):
    cfg = make_tiny_config('supervised', shapes, randomness=dict(seed=1, deterministic=True))
    (tmp_path / 'tiny.py').write_text(format_config_source(cfg))
    return tmp_path / 'tiny.py'


def test_train_has_no_process_wide_side_effects(config, shapes, tmp_path, monkeypatch):
    MMLogger.get_current_instance()  # mmengine creates its default logger on first use.
    monkeypatch.setattr(memory, '_is_tuning_enabled', False)
    cache_info, state = memory.configure_malloc_pool.cache_info(), get_process_state()
    model = mmssod.train(config=config, work_dir=tmp_path / 'run', steps=2)
    metrics = model.evaluate()
    model(shapes / 'val/0000.jpg').save(tmp_path / 'drawn.jpg')
    model.export(tmp_path / 'model')
    mmssod.load(tmp_path / 'run', config=config)
    assert get_process_state() == state
    assert memory.configure_malloc_pool.cache_info() == cache_info
    assert model.checkpoint == tmp_path / 'run/iter_2.pth'
    assert metrics['AP'] == json.loads((tmp_path / 'run/metrics.json').read_text())['AP']


def test_train_resumes_only_on_request(config, tmp_path):
    mmssod.train(config=config, work_dir=tmp_path / 'run', steps=1)
    with pytest.raises(UserError, match='resume=True'):
        mmssod.train(config=config, work_dir=tmp_path / 'run')
    mmssod.train(work_dir=tmp_path / 'run', steps=2, resume=True)
    assert (tmp_path / 'run/iter_2.pth').exists()


def test_interrupted_training_is_saved(config, tmp_path, monkeypatch):
    monkeypatch.setattr(EMATeacherHook, 'before_train_iter', interrupt_process)
    with pytest.raises(Interrupted, match='resume=True'):
        mmssod.train(config=config, work_dir=tmp_path / 'run')
    assert mmssod.load(tmp_path / 'run').checkpoint.name == 'iter_1.pth'


def test_train_reads_the_given_sources(config, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(shapes)
    sources = dict(
        labeled='val.json', unlabeled=[shapes / 'unlabeled'], val='labeled.json', steps=1
    )
    mmssod.train(**sources, work_dir=tmp_path / 'given', config=config)
    offline = {'model.detector.backbone.init_cfg': None, 'screening': None}
    mmssod.train(**sources, work_dir=tmp_path / 'generated', preset='cpu', options=offline)
    from_arguments, generated = (
        json.loads((tmp_path / name / 'split.json').read_text()) for name in ('given', 'generated')
    )
    for split in (from_arguments, generated):
        assert [os.path.basename(os.path.dirname(path)) for path in split['labeled']] == ['val'] * 6


def test_train_logs_each_warning_of_init_once(tmp_path, monkeypatch):
    paths = [tmp_path / f'{index}.jpg' for index in range(4)]
    for index, path in enumerate(paths):
        cv2.imwrite(str(path), make_texture(index, 1024, 768))
    labeled = write_annotations(tmp_path / 'labels.json', paths)['path']
    monkeypatch.setattr(SemiRunner, 'setup', Mock(side_effect=UserError('before the first step')))
    with pytest.raises(UserError, match='before the first step'):
        mmssod.train(labeled, work_dir=tmp_path / 'run', preset='cpu')
    (log,) = (path.read_text() for path in (tmp_path / 'run').rglob('*.log'))
    assert log.count('split into tiles') == log.count('held out for validation') == 1


@pytest.mark.parametrize(
    'arguments, message',
    [
        ({}, 'needs labeled or config'),
        (dict(config='my.py', preset='cpu'), 'preset only applies'),
        (dict(labeled=[None]), 'labeled must be a path'),
        (dict(labeled='absent'), 'absent'),
        (dict(labeled='export', weight='run'), "Did you mean 'weights'"),
        (dict(labeled='export', steps=0.5), 'steps must be an integer'),
    ],
)
def test_train_rejects_invalid_arguments_without_writing(tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        mmssod.train(work_dir=tmp_path / 'run', **arguments)
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope='module')
def exported(shapes, tmp_path_factory):
    """A model with thresholds, and the directory of its export."""
    directory = tmp_path_factory.mktemp('exported')
    model = mmssod.load(make_run('plain', shapes, directory / 'run'))
    model.score_thresholds = dict(zip(model.classes, (0.1, 0.9, 0.2)))
    model.export(directory / 'model', onnx=True)
    (directory / 'model/config.py').write_text('raise AssertionError')
    return model, directory / 'model'


@pytest.mark.parametrize('name', ['', 'weights.pth', 'model.onnx'])
def test_export_loads_with_the_same_predictions(exported, shapes, name, monkeypatch):
    monkeypatch.setenv('OMP_NUM_THREADS', '2')
    model, directory = exported
    image = cv2.imread(str(shapes / 'val/0000.jpg'))
    images = [cv2.resize(image, size) for size in [(333, 150), (70, 160)]]
    loaded = mmssod.load(directory / name)
    assert type(loaded) is type(model) and loaded.score_thresholds == model.score_thresholds
    actual = [*loaded(images), loaded(images[0])]
    for prediction, expected in zip(actual, model([*images, images[0]]), strict=True):
        assert prediction.names == expected.names != []
        np.testing.assert_allclose(prediction.boxes, expected.boxes, atol=0.05)


def test_onnx_graph_metrics_match_run(exported, shapes, tmp_path):
    model, directory = exported
    images = shutil.copytree(shapes / 'val', tmp_path / 'images')
    model.predict(images, tmp_path / 'labels.json', min_score=0)
    for candidate in (model, mmssod.load(directory / 'model.onnx')):
        assert candidate.evaluate(tmp_path / 'labels.json', images=images)['AP50'] > 0.95


def test_onnx_prediction_imports_no_pytorch(exported, shapes, tmp_path):
    arguments = ['predict', str(exported[1] / 'model.onnx'), str(shapes / 'val/0000.jpg')]
    code = (
        f'import sys, mmssod.cli; assert not mmssod.cli.main({arguments} + ["--tile", "64"]); '
        f'mmssod.load({arguments[1]!r})({arguments[2]!r}).save("drawn.jpg"); '
        'assert not {"torch", "mmengine", "mmdet"} & set(sys.modules)'
    )
    environment = {**os.environ, 'PYTHONPATH': os.path.dirname(mmssod.__path__[0])}
    subprocess.run([sys.executable, '-c', code], check=True, cwd=tmp_path, env=environment)
    assert json.loads((tmp_path / 'predictions.json').read_text())['annotations']


def test_onnx_rejects_inapplicable_arguments_and_other_files(exported, tmp_path):
    path = exported[1] / 'model.onnx'
    (tmp_path / 'truncated.onnx').write_bytes(path.read_bytes()[:1000])
    for source, options, message in [
        (path, dict(model='student'), 'does not apply'),
        (path, dict(device='gpu'), 'device gpu'),
        (tmp_path / 'truncated.onnx', {}, 'cannot load'),
    ]:
        with pytest.raises(UserError, match=message):
            mmssod.load(source, **options)
    with pytest.raises(UserError, match='load the run'):
        mmssod.load(path).export(tmp_path)
