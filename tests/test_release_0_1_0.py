"""Configs, run directories and splits that version 0.1.0 wrote work with the current code.

fixtures/release_0_1_0/generate.py wrote the fixture. These tests use only the released user
interface (the CLI and `mmssod.load`), so a change of the internals must not need to edit them.
"""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import mmssod
from mmssod.cli import main

FIXTURE_DIRECTORY = Path(__file__).parent / 'fixtures' / 'release_0_1_0' / 'project'
CLASSES = ('disc', 'square', 'triangle')
BOX_TOLERANCE_PIXELS = 0.05
SCORE_TOLERANCE = 1e-3


@pytest.fixture(autouse=True)
def project_copy(tmp_path, monkeypatch):
    """Run each test in a copy of the fixture. The stored `data.root` does not exist."""
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / 'project'))


def run_command(command_line):
    assert main(command_line.split()) == 0


def read_json(path):
    return json.loads(Path(path).read_text())


def read_history(run_directory):
    lines = Path(run_directory, 'history.jsonl').read_text().splitlines()
    return [json.loads(line) for line in lines]


def read_detections(path):
    """Return `{file name: (xyxy boxes, scores, class names)}` for a COCO file."""
    content = read_json(path)
    class_names = {category['id']: category['name'] for category in content['categories']}
    detections = {}
    for image in content['images']:
        rows = [row for row in content['annotations'] if row['image_id'] == image['id']]
        boxes = np.array([row['bbox'] for row in rows]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        detections[Path(image['file_name']).name] = (
            boxes,
            [row['score'] for row in rows],
            [class_names[row['category_id']] for row in rows],
        )
    return detections


def assert_detections_match_release(actual):
    expected = read_detections(FIXTURE_DIRECTORY / 'predictions.json')
    assert actual.keys() == expected.keys()
    assert sum(len(scores) for _, scores, _ in expected.values()) == 43
    for file_name, (boxes, scores, class_names) in expected.items():
        assert list(actual[file_name][2]) == class_names
        np.testing.assert_allclose(actual[file_name][0], boxes, atol=BOX_TOLERANCE_PIXELS)
        np.testing.assert_allclose(actual[file_name][1], scores, atol=SCORE_TOLERANCE)


def assert_scores_match_release(output_directory):
    """Compare the metrics, and the validation images that `--show-dir drawn` wrote."""
    expected = read_json(FIXTURE_DIRECTORY / 'run/metrics.json')
    actual = read_json(f'{output_directory}/metrics.json')
    for key in ('AP', 'AP50', 'images', 'step'):
        assert actual[key] == pytest.approx(expected[key], abs=SCORE_TOLERANCE), key
    val_images = sorted(path.name for path in Path(output_directory, 'drawn').rglob('*.jpg'))
    assert val_images == read_json('val_images.json')


def test_predict_writes_same_boxes():
    run_command('predict run unlabeled -o new.json --min-score 0')
    assert_detections_match_release(read_detections('new.json'))


@pytest.mark.parametrize('source', ['run', 'run/iter_150.pth'])
def test_load_returns_same_boxes(source):
    detector = mmssod.load(source, device='cpu')
    assert tuple(detector.classes) == CLASSES
    predictions = {path.name: detector(path, min_score=0) for path in Path('unlabeled').iterdir()}
    assert_detections_match_release(
        {name: (result.boxes, result.scores, result.names) for name, result in predictions.items()}
    )


@pytest.mark.parametrize('config', ['miniature.py', 'run/config.dump.py'])
def test_test_command_scores_same_validation_images(config):
    run_command(f'test {config} run --data-root . --work-dir scores --show-dir drawn')
    assert_scores_match_release('scores')


def test_interrupted_run_resumes_from_stored_weights():
    expected = torch.load('run/iter_150.pth', weights_only=True)['state_dict']
    for name in ('iter_150.pth', 'metrics.json', 'detections.npz'):
        Path('run', name).unlink()
    run_command('train miniature.py --data-root . --work-dir run --resume')

    actual = torch.load('run/iter_150.pth', weights_only=True)['state_dict']
    # The teacher is an EMA, so it barely depends on the random samples of the last two steps.
    key = 'teacher.roi_head.bbox_head.fc_cls.weight'
    torch.testing.assert_close(actual[key], expected[key], atol=5e-3, rtol=0)
    metrics = read_json('run/metrics.json')
    assert (metrics['step'], metrics['images']) == (150, 4)
    assert metrics['AP50'] > 0.5


@pytest.mark.parametrize(('run_directory', 'option'), [('run', ''), ('baseline', '--baseline')])
def test_finished_run_extends_with_same_split_and_history(run_directory, option):
    released_scores = [row for row in read_history(run_directory) if row['kind'] == 'val']
    run_command(
        f'train miniature.py --data-root . --work-dir {run_directory} --resume {option} '
        '--cfg-options train_cfg.max_iters=152'
    )
    scores = [row for row in read_history(run_directory) if row['kind'] == 'val']
    assert scores[:-1] == released_scores
    assert scores[-1]['step'] == 152

    checkpoint = f'{run_directory}/iter_152.pth'
    run_command(f'test miniature.py {checkpoint} --data-root . --work-dir scores --show-dir drawn')
    val_images = sorted(path.name for path in Path('scores/drawn').rglob('*.jpg'))
    assert val_images == read_json('val_images.json')
    assert read_json('scores/metrics.json')['AP'] == pytest.approx(scores[-1]['AP'])


def test_report_compares_run_with_baseline(capsys):
    run_command('report run baseline --data-root . -o report.html')
    summary, page = capsys.readouterr().out, Path('report.html').read_text()
    # The run's AP and AP50, the baseline's, and the difference in AP.
    for figure in ('50.2', '73.3', '38.3', '69.4', '+11.9'):
        assert figure in summary and figure in page
    assert 'data:image/' in page


def test_exported_mmdetection_model_gives_same_boxes():
    run_command('export run -o model')
    run_command(
        'predict model/weights.pth unlabeled --config model/config.py --min-score 0 -o a.json'
    )
    assert_detections_match_release(read_detections('a.json'))


def test_exported_onnx_graph_gives_same_boxes():
    onnxruntime = pytest.importorskip('onnxruntime')
    run_command('export run -o model --onnx')
    session = onnxruntime.InferenceSession('model/model.onnx')
    detections = {}
    for path in Path('unlabeled').iterdir():
        boxes, scores, labels = session.run(None, {'image': cv2.imread(str(path))})
        detections[path.name] = boxes, scores, [CLASSES[label] for label in labels]
    assert_detections_match_release(detections)


def test_split_selects_same_images():
    run_command('split labeled.json --images labeled --percent 25 -o new_splits')
    for name in ('labeled.1@25.json', 'labeled.1@25-unlabeled.json'):
        expected, actual = (read_json(f'{path}/{name}') for path in ('splits', 'new_splits'))
        assert [image['file_name'] for image in actual['images']] == [
            image['file_name'] for image in expected['images']
        ]
