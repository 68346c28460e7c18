import collections
import json

import onnx
import onnxruntime
import pytest

import mmssod
from mmssod.apis import export
from mmssod.cli import main
from tests.runs import write_run
from tests.tiny import make_tiny_config


@pytest.fixture
def run(shapes, tmp_path):
    cfg = make_tiny_config('supervised', shapes)
    classes = [row['name'] for row in json.loads((shapes / 'val.json').read_text())['categories']]
    return write_run(cfg, tmp_path / 'run', classes)


def test_int8_graph_is_kept_only_below_the_loss_limit(run, shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(export, 'CALIBRATION_IMAGE_COUNT', 4)
    model = tmp_path / 'model'
    command = ['export', str(run), '-o', str(model), '--int8', '--force']
    assert main(command) == 0
    assert 'in int8.' in capsys.readouterr().out

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / 'optimized.onnx')
    session = onnxruntime.InferenceSession(model / 'model.int8.onnx', options)
    counts = collections.Counter(
        n.op_type for n in onnx.load(tmp_path / 'optimized.onnx').graph.node
    )
    # One conversion before the backbone, and one after RoIAlign.
    assert counts['QuantizeLinear'] == 2 and counts['QLinearConv'] > 15 and counts['QGemm'] == 2
    stored = session.get_modelmeta().custom_metadata_map
    for key, value in json.loads((model / 'metadata.json').read_text()).items():
        assert json.loads(stored[key]) == value
    actual, expected = (
        mmssod.load(source)(shapes / 'val/0000.jpg', 0)
        for source in (model / 'model.int8.onnx', run)
    )
    assert actual.scores == pytest.approx(expected.scores, abs=0.05)

    files = {name: (model / name).read_bytes() for name in ('model.onnx', 'weights.pth')}
    monkeypatch.setattr(export, 'build_files', lambda *_: files)
    scores = iter([dict(AP=0.5, images=9), dict(AP=0.489, images=9)])
    monkeypatch.setattr(export, 'evaluate_model', lambda *_, **__: next(scores))
    assert main(command) == 0
    assert '50.00 in float32, 48.90 in int8. The loss is 1 AP or more' in capsys.readouterr().out
    assert (model / 'model.onnx').exists() and not (model / 'model.int8.onnx').exists()


def test_int8_without_images_writes_nothing(run, tmp_path, capsys):
    command = ['export', str(run), '-o', str(tmp_path / 'model'), '--int8']
    assert main([*command, '--data-root', str(tmp_path / 'absent')]) == 1
    assert 'absent' in capsys.readouterr().err and not (tmp_path / 'model').exists()
