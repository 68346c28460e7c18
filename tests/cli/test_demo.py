import json

from PIL import Image

from mmssod.apis import demo
from mmssod.cli import main


def test_demo_prints_metrics_of_both_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, 'UNLABELED_COUNT', 8)
    monkeypatch.setattr(demo, 'VAL_COUNT', 8)
    assert main(['demo', '--work-dir', str(tmp_path), '--steps', '40']) == 0
    stdout = capsys.readouterr().out
    for run in ('baseline', 'semi'):
        metrics = json.loads((tmp_path / run / 'metrics.json').read_text())
        assert metrics['AP50'] > 0
        assert f'AP50 {metrics["AP50"]:.3f}   AP {metrics["AP"]:.3f}' in stdout
    assert Image.open(tmp_path / 'detections.png').width > 700
