import pytest
import torch

from mmssod.analysis.runs import open_runs
from mmssod.apis.train import train_detector
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.checkpoint.loading import build_model, get_checkpoint_config
from mmssod.engine.inference import iter_inference_views
from mmssod.models.detectors.step import Step
from mmssod.report import write_report
from mmssod.report.artifacts import load_artifacts
from tests.tiny import make_tiny_config


def test_precision_uses_median_class_threshold(shapes, tmp_path):
    train_detector(make_tiny_config('recommended', shapes, tmp_path / 'run'))
    for file in (tmp_path / 'run').glob('iter_*.pth'):
        content = torch.load(file)
        thresholds = content['state_dict']['filters.cls.presence.best.thresholds']
        thresholds.fill_(2)[:2] = torch.tensor([0.3, 0.56])  # 2 is a class with no quota.
        torch.save(content, file)
    write_report([tmp_path / 'run'], tmp_path / 'report.html')
    page = (tmp_path / 'report.html').read_text(encoding='utf-8')
    assert 'score&nbsp;&gt;&nbsp;0.43<' in page and 'Omitted' not in page


@pytest.mark.parametrize('is_resumed', [False, True])
def test_gallery_restores_filter_state(shapes, tmp_path, is_resumed):
    for max_iters in (4, 6) if is_resumed else (6,):
        cfg = make_tiny_config('recommended', shapes, tmp_path, train_cfg__max_iters=max_iters)
        cfg.model.filters.cls.presence.floor, cfg.resume = 0.01, is_resumed
        train_detector(cfg)
    [artifacts] = load_artifacts(open_runs([tmp_path]), None)
    checkpoint = Checkpoint.read(tmp_path / 'iter_6.pth')
    model = build_model(get_checkpoint_config(checkpoint).model, checkpoint.classes).eval()
    model.load_state_dict(checkpoint.weights)
    paths = [image.path for image in artifacts.gallery]
    expected = []
    for view, _ in iter_inference_views(
        model, paths, cfg.data.scale, range(len(paths)), 1, 0, print
    ):
        with torch.no_grad():
            boxes = Step(model, {'weak': view}).pseudo('weak', 'cls')
        expected.append(boxes.scores[boxes.valid].tolist())
    kept = [
        image.boxes.scores[image.rejected_by['cls'] == ''].tolist() for image in artifacts.gallery
    ]
    assert any(expected) and kept == expected
