import torch

from mmssod.engine.checkpoint.io import Checkpoint, write_checkpoint
from mmssod.engine.checkpoint.thresholds import read_score_thresholds, write_score_thresholds


def make_scores(role, threshold, source='validation'):
    return dict(model=role, threshold_source=source, per_class=dict(cat=dict(threshold=threshold)))


def test_thresholds_are_added_by_role_and_written_once(tmp_path):
    path = tmp_path / 'iter_2.pth'
    meta = dict(iter=2, config=dict(work_dir='run'))
    write_checkpoint(path, dict(state_dict=dict(weight=torch.arange(3.0)), meta=meta))
    assert read_score_thresholds(Checkpoint.read(path), 'teacher') is None
    scores = [make_scores('teacher', 0.2), dict(model='teacher', AP=0.1)]
    metrics = dict(all=[*scores, make_scores('student', 0.3, 'default')])
    write_score_thresholds(path, metrics)
    checkpoint, inode = Checkpoint.read(path), path.stat().st_ino
    assert read_score_thresholds(checkpoint, 'teacher') == dict(cat=0.2)
    assert read_score_thresholds(checkpoint, 'student') is None
    assert checkpoint.weights['weight'].tolist() == [0, 1, 2]
    assert meta.items() <= checkpoint.meta.items()
    write_score_thresholds(path, metrics)
    assert path.stat().st_ino == inode
