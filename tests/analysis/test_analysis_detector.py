import json
import shutil
from pathlib import Path

from mmssod.analysis.detector import AnalysisDetector

RELEASED_PROJECT = Path(__file__).parents[1] / 'fixtures' / 'release_0_1_0' / 'project'


def test_explicit_config_keeps_the_split_of_a_0_1_0_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED_PROJECT, tmp_path / 'project'))
    images = AnalysisDetector('run', 'miniature.py', data_root='.').val
    expected = json.loads(Path('val_images.json').read_text())
    assert [Path(path).name for path in images.paths] == expected
