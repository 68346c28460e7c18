import re
from pathlib import Path

import pytest

from mmssod.apis.train import train_detector
from mmssod.config.load import load_config
from mmssod.engine.run_directory import RunDirectory
from tests.tiny import make_tiny_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / 'README.md', *ROOT.glob('docs/*.md'), *ROOT.glob('configs/**/README.md')]


def test_new_method_example_trains(tmp_path, shapes):
    page = (ROOT / 'docs/architecture.md').read_text()
    for name, code in re.findall(r'```python\n# (\w+\.py)\n(.*?)```', page, re.DOTALL):
        (tmp_path / name).write_text(code)
    example = load_config(tmp_path / 'my_config.py').model
    cfg = make_tiny_config('soft_teacher', shapes, tmp_path / 'run')
    cfg.model.filters.reg.border = example.filters.reg.border
    cfg.model.terms.consistency = example.terms.consistency
    train_detector(cfg)
    (logged,) = RunDirectory(tmp_path / 'run').read_history('train')
    assert 0 < logged['loss/consistency.cosine'] < 1
    assert 0 < logged['kept/reg.border'] <= logged['kept/reg.jitter']


@pytest.mark.parametrize('page', PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_link_targets_exist(page):
    targets = re.findall(r'\]\((?!https?:|#)([^)#]+)', page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
