import json
import subprocess
import sys

import numpy as np
import pytest
from mmdet.models import Shared2FCBBoxHead
from mmdet.registry import MODELS

import mmssod
from mmssod.cli import main
from tests.runs import CLASSES, HEAD, KINDS, make_run

# Only two shims come from mmssod: the ops, in place of a compiled mmcv, and `find_loader`.
MMDET_SCRIPT = """
import json, runpy, sys
shim_directory, image, output, *directories = sys.argv[1:]
for shim in ('import_system', 'ops'):
    runpy.run_path(f'{shim_directory}/{shim}.py')['install']()
from mmdet.apis import DetInferencer, inference_detector, init_detector

results = []
for directory in directories:
    model = init_detector(f'{directory}/config.py', f'{directory}/weights.pth', device='cpu')
    instances = inference_detector(model, image).pred_instances
    results.append({key: value.tolist() for key, value in instances.items()})
    results[-1]['classes'] = model.cfg.test_dataloader.dataset.metainfo.classes
inferencer = DetInferencer(weights=f'{directory}/weights.pth', device='cpu', show_progress=False)
results.append(inferencer(image, return_vis=True)['predictions'][0])
results[-1]['classes'] = inferencer.model.dataset_meta['classes']
allowed = {'mmssod', 'mmssod.errors', 'mmssod.version'}
assert {name for name in sys.modules if name.startswith('mmssod')} <= allowed
json.dump(results, open(output, 'w'))
"""


def test_mmdetection_reproduces_exported_detections(shapes, tmp_path):
    image, expected, directories = shapes / 'val/0000.jpg', [], []
    for kind in KINDS:
        run, directory = make_run(kind, shapes, tmp_path / kind), tmp_path / kind / 'model'
        assert main(['export', str(run), '-o', str(directory)]) == 0
        assert not any(b'mmssod' in file.read_bytes() for file in directory.iterdir())
        expected.append(mmssod.load(run)(image, min_score=0))
        directories.append(directory)
    shims, output = mmssod.compat.__path__[0], tmp_path / 'instances.json'
    subprocess.run(
        [sys.executable, '-c', MMDET_SCRIPT, shims, image, output, *directories], check=True
    )

    for prediction, reference in zip(
        [*expected, expected[-1]], json.loads(output.read_text()), strict=True
    ):
        boxes = np.array(reference['bboxes'])
        has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
        assert len(prediction) >= 10 and tuple(reference['classes']) == CLASSES
        np.testing.assert_allclose(prediction.boxes, boxes[has_area], atol=0.01)
        np.testing.assert_allclose(
            prediction.scores, np.array(reference['scores'])[has_area], atol=1e-4
        )
        np.testing.assert_array_equal(prediction.labels, np.array(reference['labels'])[has_area])


def test_export_loads_as_external_checkpoint(shapes, tmp_path):
    run, model = make_run('sigmas', shapes, tmp_path / 'run'), tmp_path / 'model'
    assert main(['export', str(run), '-o', str(model), '--model', 'student']) == 0
    image = shapes / 'val/0001.jpg'
    reloaded = mmssod.load(model / 'weights.pth', config=model / 'config.py')(image, 0)
    student = mmssod.load(run, model='student')(image, 0)
    np.testing.assert_allclose(reloaded.boxes, student.boxes, atol=0.01)
    assert reloaded.names == student.names
    assert not np.allclose(student.scores[:5], mmssod.load(run)(image, 0).scores[:5])


def test_export_overwrites_only_with_force(shapes, tmp_path, capsys):
    command = ['export', str(make_run('plain', shapes, tmp_path)), '-o', str(tmp_path)]
    for name in ('config.py', 'model.onnx', 'notes.txt'):
        (tmp_path / name).write_text('existing')
    assert main(command) == 1 and '--force' in capsys.readouterr().err
    assert (tmp_path / 'config.py').read_text() == 'existing'
    assert main([*command, '--force']) == 0
    assert (tmp_path / 'notes.txt').exists() and not (tmp_path / 'model.onnx').exists()


@pytest.fixture
def custom_head():
    MODELS.register_module('CustomHead', module=type('CustomHead', (Shared2FCBBoxHead,), {}))
    yield 'CustomHead'
    del MODELS.module_dict['CustomHead']


def test_export_rejects_custom_module(shapes, tmp_path, capsys, custom_head):
    run = make_run('plain', shapes, tmp_path, **{f'{HEAD}type': custom_head})
    assert main(['export', str(run), '-o', str(tmp_path / 'model')]) == 1
    assert 'bbox_head.type is CustomHead' in capsys.readouterr().err
    assert not (tmp_path / 'model').exists()
