import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Compiles the OpenMMLab packages from source, as on the first import without .pyc files.
SCRIPT = """
import multiprocessing
from importlib.machinery import SourceFileLoader

get_cached_code = SourceFileLoader.get_code

def get_code(loader, name):
    if name.partition('.')[0] in ('mmdet', 'mmcv', 'mmengine'):
        return loader.source_to_code(loader.get_data(loader.path), loader.path)
    return get_cached_code(loader, name)

SourceFileLoader.get_code = get_code
multiprocessing.set_start_method('forkserver')

from mmssod.cli import main

for command_line in (
    'train miniature.py --data-root . --work-dir new --cfg-options train_cfg.max_iters=3 '
    'model.burn_in=1 train_dataloader.num_workers=1',
    'predict new unlabeled -o new.json --workers 1',
    'report new -o new.html',
    'export new -o model',
):
    assert main(command_line.split()) == 0
assert multiprocessing.get_start_method() == 'forkserver'
"""


def test_commands_print_no_library_warning_and_keep_start_method(tmp_path, monkeypatch):
    project = shutil.copytree(ROOT / 'tests/fixtures/release_0_1_0/project', tmp_path / 'project')
    monkeypatch.setenv('PYTHONPATH', str(ROOT))
    result = subprocess.run(
        [sys.executable, '-c', SCRIPT], cwd=project, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert 'Warning' not in result.stderr
