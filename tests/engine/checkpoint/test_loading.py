"""Loading mmssod, MMDetection and malicious checkpoints for evaluation and fine-tuning."""

import json
import os
import pickle
import sys
from copy import deepcopy

import numpy as np
import pytest
import torch
from mmdet.registry import MODELS
from mmengine.runner import Runner

from mmssod.apis.evaluate import build_validator, evaluate_detector
from mmssod.apis.train import build_runner, train_detector
from mmssod.data.shapes import CLASSES
from mmssod.engine.checkpoint.io import Checkpoint, write_checkpoint
from mmssod.engine.checkpoint.loading import get_checkpoint_config, load_for_inference
from mmssod.errors import UserError
from mmssod.models.detectors.detector_config import set_num_classes
from tests.engine.subprocesses import assert_nested_equal, read_log

CLASS_LAYERS = 'roi_head.bbox_head.fc_cls, roi_head.bbox_head.fc_reg.'


def edit_categories(root, change, files=('labeled.json', 'val.json')):
    for name in files:
        coco = json.loads((root / name).read_text())
        change(coco)
        (root / name).write_text(json.dumps(coco))


def reverse_ids_and_uppercase_names(coco):
    for category in coco['categories']:
        category.update(id=10 - category['id'], name=category['name'].upper())
    for box in coco['annotations']:
        box['category_id'] = 10 - box['category_id']


def rename_first_category(coco):
    coco['categories'][0]['name'] = 'ring'


def test_class_order_and_case_do_not_change_results(make_config, shapes_copy, finished_run):
    original = build_validator(make_config(), finished_run)[0].images
    edit_categories(shapes_copy, reverse_ids_and_uppercase_names)
    for classes in (None, ('Square', 'triangle', 'disc')):
        cfg = make_config(root=shapes_copy, data__classes=classes)
        scored = build_validator(cfg, finished_run)[0].images
        assert scored.classes == CLASSES and scored.labels.tolist() == original.labels.tolist()
    train_detector(make_config(root=shapes_copy, resume=str(finished_run / 'iter_4.pth')))
    resumed, uninterrupted = (
        torch.load(f / 'iter_6.pth') for f in (shapes_copy.parent / 'run', finished_run)
    )
    assert_nested_equal(resumed['state_dict'], uninterrupted['state_dict'])


def test_class_mismatch_error_lists_both_class_sets(make_config, shapes_copy, finished_run):
    edit_categories(shapes_copy, rename_first_category)
    message = r'\(disc, square, triangle\), but the data has \(ring, square, triangle\)'
    with pytest.raises(UserError, match=message):
        evaluate_detector(make_config(root=shapes_copy), finished_run)
    with pytest.raises(UserError, match=message):
        train_detector(make_config(root=shapes_copy, resume=str(finished_run / 'iter_4.pth')))


@pytest.mark.parametrize(
    ('key', 'value', 'reason'),
    [
        ('backbone__depth', 34, 'it lacks student.backbone.layer1.2'),
        ('roi_head__bbox_head__fc_out_channels', 16, r'shape \[4, 32\], expected \[4, 16\]'),
        ('roi_head__bbox_head__bbox_coder__target_stds', [1, 1, 1, 1], 'target_stds is'),
    ],
)
def test_architecture_mismatch_is_rejected(make_config, finished_run, key, value, reason):
    change = {f'model__detector__{key}': value}
    message = rf"another architecture.*{reason}.*its classes: disc.*the config's: disc"
    with pytest.raises(UserError, match=message):
        evaluate_detector(make_config(**change), finished_run)
    with pytest.raises(UserError, match=message):
        train_detector(make_config(resume=str(finished_run / 'iter_4.pth'), **change))


@pytest.mark.parametrize('key', ['num_classes', 'detector__roi_head__bbox_head__num_classes'])
def test_conflicting_num_classes_is_rejected(make_config, key):
    with pytest.raises(UserError, match='num_classes is 80, but the data has 3'):
        build_runner(make_config(**{f'model__{key}': 80}))


def save_as_mmengine(work_dir, model_cfg, classes, is_legacy_format=False):
    """Save a checkpoint with mmengine's Runner, including its log buffers and NumPy arrays."""
    with MODELS.switch_scope_and_registry('mmdet'):
        model = MODELS.build(model_cfg)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.01)
    dataset = torch.utils.data.TensorDataset(torch.zeros(1))
    dataset.metainfo = dict(classes=classes, palette=np.zeros((3, 3)))
    runner = Runner(
        model,
        str(work_dir),
        train_dataloader=torch.utils.data.DataLoader(dataset),
        train_cfg=dict(by_epoch=False, max_iters=1),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
        param_scheduler=dict(type='MultiStepLR', milestones=[1], by_epoch=False),
        experiment_name=str(work_dir).replace('/', '_'),
    )
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner.param_schedulers = runner.build_param_scheduler(runner.param_schedulers)
    runner.message_hub.update_scalar('train/loss', 0.5)
    runner.save_checkpoint(str(work_dir), 'mmdetection.pth', by_epoch=False)
    path = work_dir / 'mmdetection.pth'
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=True)
    if is_legacy_format:
        content = torch.load(path, weights_only=False)
        torch.save(content, path, _use_new_zipfile_serialization=False)
    return str(path), model.state_dict()


@pytest.mark.parametrize('is_legacy_format', [False, True])
def test_single_detector_checkpoint_initializes_both_models(
    make_config, tmp_path, is_legacy_format
):
    detector, _ = set_num_classes(make_config().model.detector, 3)
    path, weights = save_as_mmengine(tmp_path / 'mmdetection', detector, CLASSES, is_legacy_format)
    model = build_runner(make_config('soft_teacher', load_from=path)).model
    assert_nested_equal(dict(model.student.state_dict()), weights)
    assert_nested_equal(dict(model.teacher.state_dict()), weights)
    assert 'reinitialized' not in read_log(tmp_path / 'run')
    with pytest.raises(UserError, match='cannot be resumed'):
        build_runner(make_config(resume=path))


def test_mmdetection_soft_teacher_checkpoint_keeps_both_models(make_config, tmp_path):
    detector, _ = set_num_classes(make_config().model.detector, 3)
    wrapper = dict(type='SoftTeacher', detector=detector, semi_train_cfg=dict(freeze_teacher=True))
    path, weights = save_as_mmengine(tmp_path / 'mmdetection', wrapper, CLASSES)
    fine_tuned = build_runner(make_config('soft_teacher', load_from=path)).model
    for model in (fine_tuned, build_validator(make_config(), path)[0].model):
        assert_nested_equal({name: model.state_dict()[name] for name in weights}, weights)
    assert fine_tuned.teacher_age > 1000


@pytest.mark.parametrize('classes', [('a', 'b', 'c'), ('a', 'b', 'c', 'd', 'e')])
def test_load_from_other_classes_reinitializes_only_class_layers(make_config, tmp_path, classes):
    detector, _ = set_num_classes(make_config().model.detector, len(classes))
    path, weights = save_as_mmengine(tmp_path / 'mmdetection', detector, classes)
    model = build_runner(make_config(load_from=path)).model
    student = model.student.state_dict()
    reinitialized = {
        k.rpartition('.')[0] for k in weights if not torch.equal(weights[k], student[k])
    }
    assert ', '.join(sorted(reinitialized)) + '.' == CLASS_LAYERS
    assert f'are reinitialized: {CLASS_LAYERS}' in read_log(tmp_path / 'run')
    assert_nested_equal(model.teacher.state_dict(), student)
    with pytest.raises(UserError, match='another architecture'):
        build_runner(make_config(load_from=path, model__detector__backbone__depth=34))


def test_load_from_standard_head_reinitializes_uncertainty_layers(
    make_config, tmp_path, finished_run
):
    runner = build_runner(make_config('combined', load_from=str(finished_run)))
    assert 'reinitialized: roi_head.bbox_head.fc_quality, roi_head.bbox_head.fc_reg.' in read_log(
        tmp_path / 'run'
    )
    assert runner.model.teacher_age == 1


class Payload:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize('is_zip', [True, False])
def test_read_does_not_execute_pickled_code(tmp_path, is_zip):
    marker_file, path = tmp_path / 'marker', tmp_path / 'malicious.pth'
    code = f'open({str(marker_file)!r}, "w").close()'

    def read(payload):
        content = {'state_dict': {'weight': torch.ones(1)}, 'meta': payload}
        torch.save(content, path, _use_new_zipfile_serialization=is_zip)
        return Checkpoint.read(path)

    for payload in (Payload(exec, code), Payload(eval, code), Payload(getattr, 'a', 'upper')):
        assert type(read(payload).content['meta']).__name__ == '_Placeholder'
    with pytest.raises(UserError, match='not a checkpoint'):
        read(Payload(os.mkdir, str(marker_file)))
    assert not marker_file.exists()


def test_stored_config_does_not_execute_code(tmp_path, finished_run, monkeypatch):
    marker_file = tmp_path / 'marker'
    code = f'open({str(marker_file)!r}, "w").close()'
    (tmp_path / 'injected.py').write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    original = torch.load(finished_run / 'iter_6.pth')

    def load_modified(change):
        content = deepcopy(original)
        change(content['meta']['config'], content['meta']['config']['model'])
        checkpoint = Checkpoint(tmp_path / 'malicious.pth', content)
        return load_for_inference(checkpoint, get_checkpoint_config(checkpoint), checkpoint.classes)

    coder = dict(type='CameraMotionCompensation', warp_mode=code)
    distiller = dict(type='KnowledgeDistillationSingleStageDetector', teacher_config='injected.py')
    for change in (
        lambda _, model: model['detector']['neck'].update(type='injected.Neck'),
        lambda _, model: model['detector']['neck'].update(type='injected'),
        lambda _, model: model['detector']['rpn_head'].update(bbox_coder=coder),
        lambda _, model: model['detector'].update(distiller),
        lambda _, model: model.update(
            detector=[*model['detector'].items(), ('type', 'injected.X')]
        ),
    ):
        with pytest.raises(UserError, match='could run code'):
            load_modified(change)
    load_modified(lambda config, _: config.update(custom_imports=dict(imports=['injected'])))
    load_modified(lambda _, model: model['detector']['neck'].update(_scope_='injected'))
    assert not marker_file.exists() and 'injected' not in sys.modules


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        ([1], 'no named weights'),
        ({'state_dict': 3}, 'no weights'),
        ({'weight': torch.tensor([torch.nan])}, 'non-finite'),
        ({'format_version': 2}, 'newer mmssod'),
        ({'format_version': 1, 'weight': torch.ones(1)}, r'has no meta\.config'),
    ],
)
def test_read_rejects_invalid_checkpoint(tmp_path, content, message):
    torch.save(content, tmp_path / 'invalid.pth')
    with pytest.raises(UserError, match=message):
        Checkpoint.read(tmp_path / 'invalid.pth')


def test_write_rejects_non_finite_state(tmp_path):
    with pytest.raises(UserError, match='non-finite'):
        write_checkpoint(tmp_path / 'iter_1.pth', {'optimizer': [torch.tensor([1, torch.inf])]})
    assert not list(tmp_path.iterdir())
