import json
import shutil
from pathlib import Path

import pytest

from mmssod.analysis.runs import open_runs
from mmssod.apis.evaluate import evaluate_model
from mmssod.apis.train import train_detector
from mmssod.engine.detector import Detector
from mmssod.evaluation import paired_interval
from mmssod.report.artifacts import load_artifacts
from mmssod.report.rounds import compare_rounds
from tests.report.pages import get_summary, run_report, set_detections
from tests.tiny import make_tiny_config

pytestmark = pytest.mark.usefixtures('runs')


def test_second_argument_is_compared_with_first():
    shutil.copytree('baseline', 'round2')
    truth, first = set_detections('baseline', slice(None, None, 2))
    _, second = set_detections('round2', slice(None))
    gain = {key: 100 * value for key, value in paired_interval(truth, second, first)['AP'].items()}
    summary = get_summary(run_report('baseline', 'round2'), 1)
    assert "It is better than 'baseline'." in summary
    assert '{gain:+.1f} AP (95% interval {low:+.1f} to {high:+.1f})'.format(**gain) in summary
    assert "It is worse than 'round2'." in get_summary(run_report('round2', 'baseline'), 1)


def train_second_round(shapes, edit_annotations):
    """Train on a copy of `shapes` after `edit_annotations(labeled, val)` on its COCO content."""
    root = shutil.copytree(shapes, Path('data').resolve())
    files = [root / 'labeled.json', root / 'val.json']
    contents = [json.loads(file.read_text()) for file in files]
    for content, file in zip(contents, files):
        for image in content['images']:
            image['file_name'] = str(root / file.stem / image['file_name'])
    edit_annotations(*contents)
    for content, file in zip(contents, files):
        file.write_text(json.dumps(content))
    cfg = make_tiny_config('supervised', root, 'round2', train_cfg__max_iters=2)
    cfg.train_dataloader.num_workers = cfg.val_dataloader.num_workers = 0
    train_detector(cfg)


def test_rounds_with_different_data_are_compared_on_held_out_images(shapes):
    def move_image_and_add_class(labeled, val):
        image = labeled['images'].pop()
        moved = [box for box in labeled['annotations'] if box['image_id'] == image['id']]
        labeled['annotations'] = [box for box in labeled['annotations'] if box not in moved]
        val['images'].insert(0, dict(image, id=-1))
        val['annotations'] += [dict(box, id=-box['id'] - 1, image_id=-1) for box in moved]
        for content in (labeled, val):
            content['categories'].insert(0, dict(id=-5, name='arrow'))
            content['annotations'].append(
                dict(content['annotations'][0], id=999, category_id=-5, bbox=[1, 1, 9, 9])
            )

    train_second_round(shapes, move_image_and_add_class)
    set_detections('round2', slice(None))
    comparison = compare_rounds(*load_artifacts(open_runs(['baseline', 'round2']), None))
    expected = evaluate_model(Detector('baseline/iter_6.pth'), shapes / 'val.json')['AP']
    assert comparison.previous_ap == pytest.approx(expected)
    assert comparison.gains['AP'].value == pytest.approx(1 - expected)
    summary = get_summary(run_report('baseline', 'round2'), 1)
    assert 'on 6 of its validation images that neither run was trained on' in summary
    assert "omits arrow, which 'baseline' cannot detect" in summary


def test_comparison_excludes_training_images_of_first_round(shapes):
    def swap_parts(labeled, val):
        for key in labeled:
            labeled[key], val[key] = val[key], labeled[key]

    train_second_round(shapes, swap_parts)
    summary = get_summary(run_report('baseline', 'round2'), 1)
    assert "better than 'baseline' is not known. No validation image" in summary
