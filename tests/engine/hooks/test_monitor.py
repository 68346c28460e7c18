from types import SimpleNamespace

import numpy as np
import pytest

from mmssod.apis.train import build_runner, train_detector
from mmssod.engine.hooks import PseudoLabelMonitor
from mmssod.engine.hooks.monitor import diagnose_pseudo_labels
from mmssod.engine.run_directory import RunDirectory


@pytest.mark.parametrize(
    ('pseudo_counts', 'peak', 'expected'),
    [
        ([0.9, 0.8, 0.4], 2.5, []),
        ([0.1, 0, 0], 0.1, []),
        ([0, 0, 0], 0, ['no_boxes']),
        ([9, 9, 9], 27, ['too_many_boxes']),
        ([0.1, 0, 0], 2.5, ['too_few_boxes']),
        ([2, 0.1, 0], 2.5, ['dominant_class']),
    ],
)
def test_diagnose_pseudo_labels_detects_failure_modes(pseudo_counts, peak, expected):
    assert (
        list(
            diagnose_pseudo_labels(
                'cls', np.array(pseudo_counts), np.ones(3), peak, ('a', 'b', 'c')
            )
        )
        == expected
    )


@pytest.mark.parametrize(
    ('thr', 'fragment'),
    [
        (0.999, "No pseudo box has entered the set 'cls'"),
        (0.01, 'raise model.filters.cls.score.thr (now 0.01)'),
    ],
)
def test_monitor_warns_once_with_cause(make_config, tmp_path, thr, fragment):
    options = dict(
        model__detector__test_cfg__rcnn__max_per_img=30, default_hooks__monitor__window=2
    )
    train_detector(make_config('unbiased_teacher', model__filters__cls__score__thr=thr, **options))
    [warning] = RunDirectory(tmp_path / 'run').read_history('warning')
    assert fragment in warning['message']


def test_monitor_detects_collapse_after_resume(make_config):
    runner, monitor = build_runner(make_config()), PseudoLabelMonitor()
    runner.run_directory.append_record('val', 2, AP=0.3, all=[dict(model='teacher', AP50=0.6)])
    monitor.before_train(runner)
    warnings = []
    for ap50 in (0.4, 0.2, 0.1):
        stub_runner = SimpleNamespace(metrics={'AP50': ap50}, warn=warnings.append)
        monitor.after_val_epoch(stub_runner, {'teacher/AP50': ap50})
    assert len(warnings) == 1 and 'fell from 0.60 to 0.20' in warnings[0]
