import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from mmdet.evaluation import CocoMetric
from mmengine.evaluator import Evaluator

from mmssod.apis.evaluate import evaluate_model
from mmssod.apis.train import train_detector
from mmssod.cli import main
from mmssod.data.detections import Detections
from mmssod.data.formats import read_labeled
from mmssod.data.shapes import generate_shapes_dataset
from mmssod.engine.detector import Detector
from mmssod.errors import UserError
from tests.tiny import make_tiny_config

pytestmark = pytest.mark.slow


@pytest.fixture(scope='module')
def trained_directory(shapes, tmp_path_factory):
    """A directory with `run`, its `config.py`, and new annotated images in `new`."""
    directory = tmp_path_factory.mktemp('evaluated')
    options = dict(train_cfg__max_iters=60, optim_wrapper__optimizer__lr=3e-3)
    cfg = make_tiny_config('supervised', shapes, directory / 'run', **options)
    cfg.train_dataloader.num_workers = cfg.val_dataloader.num_workers = 0
    cfg.dump(directory / 'config.py')
    train_detector(cfg)
    generate_shapes_dataset(directory / 'new', labeled=1, unlabeled=1, val=5, seed=1)
    return directory


@pytest.fixture
def training_metrics(trained_directory, tmp_path, monkeypatch):
    """Change to a copy of `trained_directory`, and return the run's final metrics."""
    monkeypatch.chdir(shutil.copytree(trained_directory, tmp_path / 'copy'))
    return read_json('run/metrics.json')


def read_json(path):
    return json.loads(Path(path).read_text())


def get_thresholds(metrics):
    return {name: row['threshold'] for name, row in metrics['per_class'].items()}


def test_run_alone_reproduces_validation_and_prints_table(training_metrics, capsys, shapes):
    assert main(['test', 'run']) == 0
    output, metrics = capsys.readouterr().out, read_json('run/test/metrics.json')
    assert metrics['all'][0] == training_metrics['all'][0]
    assert metrics['threshold_source'] == 'validation'
    for text in (f'{shapes}/val.json', 'validation part, 6 images', 'run/iter_60.pth'):
        assert text in output
    assert 'optimistic: the thresholds were chosen on 6 of these images' in output
    truth = read_labeled(shapes / 'val.json').images
    for label, name in enumerate(truth.classes):
        [cells] = [line.split() for line in output.splitlines() if line.startswith(name)]
        rows = truth.labels == label
        assert cells[1:3] == [str(len(set(truth.box_images[rows]))), str(rows.sum())]
        assert float(cells[4]) == pytest.approx(100 * metrics['per_class'][name]['AP50'], abs=0.06)


def test_dataset_uses_stored_thresholds_and_dumps_for_mmdetection(training_metrics, capsys):
    assert main(['test', 'run', 'new/val.json', '--tta', '--out', 'dump/boxes.pkl']) == 0
    output, metrics = capsys.readouterr().out, read_json('run/test/val/metrics.json')
    assert get_thresholds(metrics) == get_thresholds(training_metrics)
    assert 'optimistic' not in output and 'with mirrored images' in output
    evaluator = Evaluator(CocoMetric('new/val.json'))
    evaluator.dataset_meta = dict(classes=tuple(metrics['per_class']))
    expected = evaluator.offline_evaluate(pickle.loads(Path('dump/boxes.pkl').read_bytes()))
    assert metrics['AP50'] == pytest.approx(expected['coco/bbox_mAP_50'], abs=1e-3)
    assert metrics['AP50'] > 0


def test_copied_checkpoint_keeps_its_thresholds(training_metrics):
    shutil.copy('run/iter_60.pth', 'copy.pth')
    assert Detector('copy.pth').score_thresholds == get_thresholds(training_metrics)


def test_export_scores_as_its_run(training_metrics, capsys):
    assert main(['export', 'run', '-o', 'model', '--onnx']) == 0
    assert main(['test', 'run', 'new/val.json']) == 0
    expected = read_json('run/test/val/metrics.json')
    for source in (['model'], ['model/model.onnx'], ['model', '--config', 'config.py']):
        assert main(['test', source[0], 'new/val.json', *source[1:]]) == 0
        metrics = read_json('work_dirs/model/test/val/metrics.json')
        assert get_thresholds(metrics) == get_thresholds(training_metrics)
        assert metrics['AP'] == pytest.approx(expected['AP'], abs=2e-3) and metrics['AP'] > 0
        shutil.rmtree('work_dirs')
    for arguments, message in [([], 'no validation images'), (['new', '--tta'], '--tta does not')]:
        assert main(['test', 'model', *arguments]) == 1
        assert message in capsys.readouterr().err


def test_config_form_uses_checkpoint_scale_unless_overridden(training_metrics):
    with open('config.py', 'a') as file:
        file.write("data['scale'] = (48, 48)\n")
    arguments = ['test', 'config.py', 'run', '--work-dir', 'scores']
    assert main(arguments) == 0
    assert read_json('scores/metrics.json')['AP'] == training_metrics['AP']
    assert main([*arguments, '--cfg-options', 'data.scale=(48,48)']) == 0
    metrics = read_json('scores/metrics.json')
    assert metrics['inference'] == 'scale 48 x 48' and metrics['AP'] != training_metrics['AP']


def test_tiled_test_scores_whole_images(training_metrics):
    assert main(['test', 'run', '--tta', '--cfg-options', 'data.tiling.size=64']) == 0
    metrics = read_json('run/test/metrics.json')
    assert 'tiles of 64 x 64' in metrics['inference'] and metrics['images'] == 6
    assert metrics['AP'] != training_metrics['AP']
    for name, row in metrics['per_class'].items():
        assert row['boxes'] == training_metrics['per_class'][name]['boxes']


def test_dataset_defaults_to_its_test_part(training_metrics, shapes):
    for part, root in (('train', shapes), ('valid', shapes), ('test', Path('new'))):
        name = 'labeled' if part == 'train' else 'val'
        shutil.copytree(root / name, f'export/{part}')
        shutil.copy(root / f'{name}.json', f'export/{part}/_annotations.coco.json')
    for options, expected in (([], ('test', 5, 0)), (['--split', 'val'], ('val', 6, 6))):
        assert main(['test', 'run', 'export', *options]) == 0
        metrics = read_json('run/test/export/metrics.json')
        keys = ('split', 'images', 'thresholds_chosen_on_images')
        assert tuple(metrics[key] for key in keys) == expected


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (['missing'], 'no run directory or checkpoint missing'),
        (['run', 'missing'], 'missing'),
        (['run', '--data-root', 'new/val'], 'If the data has moved, pass --data-root'),
        (['run', '--out', 'boxes.json'], '--out must be a .pkl file'),
        (['run', '--split', 'val'], "'split' applies to a dataset"),
        (['run', 'new/val.json', '--split', 'test'], "no separate 'test' part"),
    ],
)
def test_invalid_arguments_write_nothing(training_metrics, arguments, message, capsys):
    assert main(['test', *arguments]) == 1
    assert message in capsys.readouterr().err and not Path('run/test').exists()


def test_evaluate_model_matches_training_and_warns_of_leakage(training_metrics, shapes, capsys):
    detector, files = Detector('run'), set(Path().rglob('*'))
    thresholds = get_thresholds(training_metrics)
    metrics = evaluate_model(detector, checkpoint=detector.checkpoint, score_thresholds=thresholds)
    for key in ('AP', 'precision', 'recall'):
        assert metrics[key] == pytest.approx(training_metrics[key])
    with pytest.warns(UserWarning, match='was trained on 6 of the 6'):
        evaluate_model(detector, shapes / 'labeled.json', checkpoint=detector.checkpoint)
    assert set(Path().rglob('*')) == files and not capsys.readouterr().out


class OracleModel:
    """Returns the annotations of `truth` whose class is in `classes`, at twice the image size."""

    def __init__(self, truth, classes):
        self.truth, self.classes = truth, classes

    def detect_files(self, paths):
        for index in range(len(paths)):
            rows = self.truth.get_rows(index)
            names = [self.truth.classes[label] for label in self.truth.labels[rows]]
            labels = np.array([(*self.classes, name).index(name) for name in names])
            boxes = Detections(0 * labels, self.truth.boxes[rows], np.ones(len(labels)), labels)
            boxes = replace(boxes, boxes=2 * boxes.boxes)[labels < len(self.classes)]
            yield index, tuple(2 * self.truth.sizes[index]), boxes


def test_evaluate_model_matches_classes_by_name(shapes):
    dataset = shapes / 'val.json'
    truth = read_labeled(dataset).images
    with pytest.warns(UserWarning, match=f'boxes of {truth.classes[0]} in .* are not scored'):
        metrics = evaluate_model(OracleModel(truth, truth.classes[:0:-1]), dataset)
    assert (metrics['AP'], metrics['precision'], metrics['recall']) == (1, 1, 1)
    assert metrics['ignored_classes'] == [truth.classes[0]]
    assert 'no stored thresholds' in str(metrics) and json.loads(json.dumps(metrics)) == metrics
    with pytest.raises(UserError, match=r"no box of the model's classes \(cat\)"):
        evaluate_model(OracleModel(truth, ('cat',)), dataset)
    with pytest.raises(UserError, match='give the dataset'):
        evaluate_model(OracleModel(truth, truth.classes))


def test_dense_images_are_not_silently_capped(trained_directory, shapes, tmp_path):
    content = read_json(shapes / 'val.json')
    image, category = content['images'][0], content['categories'][0]
    boxes = [[6 * x, 6 * y, 5, 5] for x in range(11) for y in range(11)]
    annotations = [dict(image_id=image['id'], category_id=category['id'], bbox=b) for b in boxes]
    images = [dict(image, file_name=str(shapes / 'val' / image['file_name']))]
    dataset = tmp_path / 'dense.json'
    dataset.write_text(json.dumps(dict(content, images=images, annotations=annotations)))
    truth = read_labeled(dataset).images
    model = OracleModel(truth, truth.classes)
    assert evaluate_model(model, dataset)['AP'] == pytest.approx(1)
    with pytest.warns(UserWarning, match='121 boxes of one class, but only max_detections=100'):
        evaluate_model(model, dataset, checkpoint=trained_directory / 'run')
