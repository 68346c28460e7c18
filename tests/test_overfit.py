"""End-to-end accuracy: a wrong loss, box transform or decoder cannot fit the training images."""

import json

from mmssod.cli import main
from mmssod.data.shapes import generate_shapes_dataset

CONFIG = """
_base_ = 'mmssod::demo.py'
train_cfg = dict(max_iters=200, val_interval=None)
train_dataloader = dict(batch_size=8)
default_hooks = dict(ema=dict(keep=0.9))
"""


def test_detector_overfits_four_images(tmp_path, monkeypatch):
    generate_shapes_dataset(tmp_path, labeled=4, unlabeled=0, val=2)
    monkeypatch.chdir(tmp_path)
    (tmp_path / 'overfit.py').write_text(CONFIG)
    path_options = ['--data-root', '.', '--work-dir']
    assert main(['train', 'overfit.py', *path_options, 'run', '--baseline']) == 0
    validate_on_train = ['--cfg-options', 'data.val.path=labeled.json', 'data.val.images=labeled']
    assert main(['test', 'overfit.py', 'run', *path_options, 'scores', *validate_on_train]) == 0
    metrics = json.loads((tmp_path / 'scores/metrics.json').read_text())
    assert metrics['images'] == 4
    assert metrics['AP50'] > 0.9
