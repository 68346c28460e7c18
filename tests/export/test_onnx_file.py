import json
import os
import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from mmdet.registry import MODELS
from mmengine import Config
from numpy.random import default_rng
from PIL import Image

import mmssod
from mmssod.apis.export import export_model
from mmssod.cli import main
from mmssod.compat.configs import get_config_directory
from mmssod.data.images import read_image
from mmssod.datasets.transforms import Rescale
from mmssod.datasets.transforms.inputs import make_pipeline_input
from mmssod.engine.detector import Detector
from mmssod.export import onnx_graph
from mmssod.export.onnx_preprocessing import build_preprocessing_graph
from mmssod.export.quantization import quantize_graph
from tests.runs import CLASSES, make_run, write_run
from tests.tiny import make_tiny_config
from tests.tiny_backbones import shrink_dinov2, use_backbone
from tests.tiny_detectors import _apply_size_overrides, make_detector_config


def test_graph_preprocessing_matches_rescale_transform_and_mmdetection():
    statistics = dict(mean=[120, 110, 100], std=[50, 60, 70], bgr_to_rgb=True)
    preprocessor = MODELS.get('DetDataPreprocessor')(**statistics, pad_size_divisor=32, pad_value=1)
    graph = build_preprocessing_graph(preprocessor, (256, 200))
    session, generator = onnxruntime.InferenceSession(graph.SerializeToString()), default_rng(0)
    shapes = [(1, 1), (1, 900), (400, 512), (101, 256), *generator.integers(2, 700, (20, 2))]
    for shape in shapes:
        image = generator.integers(0, 256, (*shape, 3), np.uint8)
        pixels, size, original_size = session.run(None, {'image': image})
        resized = Rescale()(make_pipeline_input(image, (256, 200)))['img']
        batch = dict(inputs=[torch.from_numpy(resized).permute(2, 0, 1)])
        expected = preprocessor(batch)['inputs'].numpy()
        assert (*size, *original_size) == (*resized.shape[1::-1], *shape[::-1])
        # OpenCV's builds round differently on some processors, by one intensity level.
        np.testing.assert_allclose(pixels.reshape(expected.shape), expected, atol=1 / 49)


def assert_export_matches_predict(run, shapes, output_directory):
    assert main(['export', str(run), '-o', str(output_directory), '--onnx']) == 0
    session = onnxruntime.InferenceSession(output_directory / 'model.onnx')
    detector = mmssod.load(run)
    source_image = cv2.imread(str(shapes / 'val/0000.jpg'))
    for size in [(128, 96), (301, 517), (90, 41)]:
        image = cv2.resize(source_image, size)
        boxes, scores, labels = session.run(None, {'image': image})
        expected, has_area = detector(image, 0), (boxes[:, 2:] > boxes[:, :2]).all(1)
        assert len(expected) >= 5
        np.testing.assert_allclose(boxes[has_area], expected.boxes, atol=0.05)
        np.testing.assert_allclose(scores[has_area], expected.scores, atol=1e-4)
        np.testing.assert_array_equal(labels[has_area], expected.labels)
    for shape in [(1, 1, 3), (2, 900, 3)]:
        assert np.isfinite(session.run(None, {'image': np.zeros(shape, np.uint8)})[0]).all()
    return session


def assert_quantized_graph_is_close(session, shapes, directory):
    image = cv2.imread(str(shapes / 'val/0000.jpg'))
    quantize_graph(directory / 'model.onnx', directory / 'int8.onnx', [image])
    assert 'DequantizeLinear' in {n.op_type for n in onnx.load(directory / 'int8.onnx').graph.node}
    _, scores, _ = onnxruntime.InferenceSession(directory / 'int8.onnx').run(None, {'image': image})
    np.testing.assert_allclose(scores[:5], session.run(None, {'image': image})[1][:5], atol=0.1)


@pytest.mark.parametrize('kind', ['agnostic', 'fcos', 'retinanet'])
def test_graph_detections_match_predict(kind, shapes, tmp_path):
    session = assert_export_matches_predict(make_run(kind, shapes, tmp_path), shapes, tmp_path)
    assert tuple(json.loads(session.get_modelmeta().custom_metadata_map['classes'])) == CLASSES
    assert [(value.name, value.type, value.shape) for value in session.get_inputs()] == [
        ('image', 'tensor(uint8)', ['height', 'width', 3])
    ]
    assert [(value.name, value.type, value.shape) for value in session.get_outputs()] == [
        ('boxes', 'tensor(float)', ['objects', 4]),
        ('scores', 'tensor(float)', ['objects']),
        ('labels', 'tensor(int64)', ['objects']),
    ]
    onnx.checker.check_model(model := onnx.load(tmp_path / 'model.onnx'))
    assert [opset.domain for opset in model.opset_import] == ['']
    assert os.fsencode(mmssod.__path__[0]) not in model.SerializeToString()


@pytest.mark.parametrize('name', ['dinov2-small', 'test_convnext'])
def test_timm_backbone_exports(name, shapes, tmp_path, monkeypatch):
    shrink_dinov2(monkeypatch)
    cfg = use_backbone(make_tiny_config('supervised', shapes), name)
    run = write_run(cfg, tmp_path / 'run')
    session = assert_export_matches_predict(run, shapes, tmp_path)
    assert_quantized_graph_is_close(session, shapes, tmp_path)
    config = Config.fromfile(tmp_path / 'config.py')
    assert 'mmssod.models.backbones.timm_backbone' in config.custom_imports.imports


class TimmWrapper(torch.nn.Module):
    def __init__(self, pretrained=True):
        super().__init__()
        options = dict(features_only=True, out_indices=(2, 3))
        self.network = timm.create_model('test_efficientnet', pretrained, **options)

    def forward(self, images):
        return tuple(self.network(images))


def test_custom_timm_wrapper_exports_without_download(shapes, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS.module_dict, 'TimmWrapper', TimmWrapper)
    cfg = make_tiny_config('supervised', shapes)
    cfg.model.detector.backbone = dict(type='TimmWrapper', pretrained=False)
    cfg.model.detector.neck.in_channels = [32, 48]
    run = write_run(cfg, tmp_path / 'run')
    cfg.dump(tmp_path / 'custom.py')
    detector = Detector(run, tmp_path / 'custom.py')
    detector.config.model.detector.backbone.pretrained = True
    monkeypatch.setattr(timm.models._builder, 'load_pretrained', None)
    assert tmp_path / 'model.onnx' in export_model(detector, tmp_path, onnx=True).files


@pytest.mark.parametrize('name', ['detr', 'dab-detr'])
def test_detr_exports(name, shapes, tmp_path):
    cfg = make_detector_config('detr', shapes)
    detector = Config.fromfile(get_config_directory() / f'_base_/detectors/{name}_r50.py').detector
    _apply_size_overrides(detector)
    detector.update(backbone=cfg.model.detector.backbone, neck=cfg.model.detector.neck)
    cfg.model.detector = detector
    session = assert_export_matches_predict(write_run(cfg, tmp_path / 'run'), shapes, tmp_path)
    assert_quantized_graph_is_close(session, shapes, tmp_path)


def test_export_rejects_mismatching_graph(shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(onnx_graph, '_clip_boxes', lambda boxes, size: boxes + 1)
    run = make_run('plain', shapes, tmp_path)
    assert main(['export', str(run), '-o', str(tmp_path / 'model'), '--onnx']) == 1
    assert "of its boxes match PyTorch's" in capsys.readouterr().err
    assert not (tmp_path / 'model').exists()


def test_export_rejects_unsupported_nms(shapes, tmp_path, capsys):
    soft_nms = {'model__detector__test_cfg__rcnn__nms__type': 'soft_nms'}
    run = make_run('plain', shapes, tmp_path, **soft_nms)
    assert main(['export', str(run), '-o', str(tmp_path / 'model'), '--onnx']) == 1
    assert '--onnx covers Faster R-CNN' in capsys.readouterr().err


def test_documented_recipe_gives_the_pixels_and_boxes_of_predict(shapes, tmp_path):
    run = make_run('plain', shapes, tmp_path / 'run')
    assert main(['export', str(run), '-o', str(tmp_path / 'model'), '--onnx']) == 0
    source_image, exif = Image.open(shapes / 'val/0000.jpg'), Image.Exif()
    exif[0x0112] = 6
    source_image.save(tmp_path / 'rotated.avif', exif=exif)
    Image.fromarray(np.asarray(source_image.convert('L'), np.uint16) * 16).save(
        tmp_path / '12bit.png'
    )
    source_image.putalpha(Image.linear_gradient('L').resize(source_image.size))
    source_image.save(tmp_path / 'transparent.png')
    names = ['rotated.avif', '12bit.png', 'transparent.png']

    page = (Path(__file__).parents[2] / 'docs/export.md').read_text()
    recipe = re.search(r'## ONNX.*?```python\n(.*?)```', page, re.DOTALL)[1]
    program = "import numpy, sys\nsys.modules['mmssod'] = None\n" + ''.join(
        f'{recipe}numpy.savez({name!r}, pixels=read_image({name!r}), boxes=boxes)\n'.replace(
            'photo.jpg', name
        )
        for name in names
    )
    subprocess.run([sys.executable, '-c', program], cwd=tmp_path, check=True)

    detector = mmssod.load(run)
    for name in names:
        actual = np.load(tmp_path / f'{name}.npz')
        expected_pixels = read_image(tmp_path / name, detector.intensity_range)
        np.testing.assert_array_equal(actual['pixels'], expected_pixels)
        boxes = actual['boxes'][(actual['boxes'][:, 2:] > actual['boxes'][:, :2]).all(1)]
        np.testing.assert_allclose(boxes, detector(tmp_path / name, 0).boxes, atol=0.05)


def test_documented_tiling_recipe_gives_the_boxes_of_predict(shapes, tmp_path):
    cfg = make_tiny_config('supervised', shapes, data__tiling=dict(size=96))
    run, model = write_run(cfg, tmp_path / 'run'), tmp_path / 'model'
    detector = Detector(run)
    detector.score_thresholds = dict(zip(CLASSES, (0.1, 0.2, 0.4)))
    export_model(detector, model, onnx=True)
    image = cv2.resize(cv2.imread(str(shapes / 'val/0000.jpg')), (200, 150))
    for name in ('large.jpg', 'photo.jpg'):
        cv2.imwrite(str(tmp_path / name), image)
    expected = detector(tmp_path / 'large.jpg')
    assert len(expected) >= 3
    for source in (model, model / 'weights.pth', model / 'model.onnx'):
        loaded = mmssod.load(source)
        assert loaded.score_thresholds == detector.score_thresholds
        np.testing.assert_allclose(loaded(tmp_path / 'large.jpg').boxes, expected.boxes, atol=0.05)

    page = (Path(__file__).parents[2] / 'docs/export.md').read_text().partition('## ONNX')[2]
    program = ''.join(re.findall(r'```python\n(.*?)```', page, re.DOTALL))
    subprocess.run(
        [sys.executable, '-c', f'{program}np.save("boxes", boxes)'], cwd=tmp_path, check=True
    )
    distances = np.abs(expected.boxes[:, None] - np.load(tmp_path / 'boxes.npy')).max(2)
    assert distances.min(1).max() < 0.05
