import shutil

import pytest

from mmssod.apis.train import train_detector
from mmssod.config.baseline import convert_to_baseline
from tests.tiny import make_tiny_config


@pytest.fixture(scope='session')
def trained_runs(shapes, tmp_path_factory):
    """A directory with the finished runs `semi` and `baseline`."""
    root = tmp_path_factory.mktemp('trained')
    for name in ('semi', 'baseline'):
        options = dict(default_hooks__logger__interval=1, train_cfg__val_interval=3)
        cfg = make_tiny_config('soft_teacher', shapes, root / name, **options)
        cfg.val_dataloader.num_workers = 0
        if name == 'baseline':
            convert_to_baseline(cfg)
        train_detector(cfg)
    return root


@pytest.fixture
def runs(trained_runs, tmp_path, monkeypatch):
    """Change to a directory with modifiable copies of the runs."""
    shutil.copytree(trained_runs, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path
