from pathlib import Path

import pytest

from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.inference_config import read_embedded_config
from mmssod.errors import UserError

PIPELINE = "[dict(type='Resize', scale=(64, 48), keep_ratio=True)]"


def read_config(model_source):
    source = f'model = {model_source}\ntest_dataloader = dict(dataset=dict(pipeline={PIPELINE}))'
    return read_embedded_config(Checkpoint(Path('weights.pth'), dict(meta=dict(cfg=source))))


def test_embedded_source_is_parsed():
    cfg = read_config("dict(type='FCOS', ranges=[(-1, float('inf'))], init_cfg=dict(a=1))")
    assert cfg.model.detector == dict(type='FCOS', ranges=[(-1, float('inf'))])
    assert cfg.data.scale == (64, 48)


def test_embedded_code_is_not_executed(tmp_path):
    with pytest.raises(UserError, match='--config'):
        read_config(f'dict(type=open({str(tmp_path / "created")!r}, "w"))')
    assert not list(tmp_path.iterdir())
    with pytest.raises(UserError, match='could run code'):
        read_config("dict(type='os.getcwd')")
