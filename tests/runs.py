"""Run directories whose tiny detectors predict many distinct boxes, made without training."""

import torch

from mmssod.compat.configs import get_config_directory
from mmssod.config.load import load_config
from mmssod.engine.checkpoint.io import write_checkpoint
from tests.tiny import make_tiny_config, make_tiny_model

CLASSES = ("it's {{ fileDirname }}", 'б"\\n', '{{$HOME:x}}')  # noqa: RUF001
HEAD = 'model__detector__roi_head__bbox_head__'
KINDS = {
    'plain': ('supervised', {}),
    'sigmas': ('ocl_rupl', {}),  # with SoftmaxFocalLoss
    'agnostic': ('combined', {f'{HEAD}reg_class_agnostic': True}),
    'ious': ('soft_teacher', {f'{HEAD}type': 'IoUBBoxHead', f'{HEAD}iou_weight': 2.0}),
    'fcos': ('fcos_ocl_rupl', None),
    'retinanet': ('retinanet', None),
}


def _make_one_stage_config(method, shapes):
    cfg = make_tiny_config('supervised', shapes)
    detector = load_config(get_config_directory() / f'small/{method}.py').model.detector
    detector.backbone.update(base_channels=4, stem_channels=4, init_cfg=None)
    detector.neck.in_channels = [4, 8, 16, 32]
    cfg.model.detector = detector
    return cfg


def make_run(kind, shapes, directory, **extra_options):
    """Write a run whose teacher and student differ, and have no near-zero layer."""
    method, options = KINDS[kind]
    if options is None:
        cfg = _make_one_stage_config(method, shapes)
    else:
        pooling = 'model__detector__roi_head__bbox_roi_extractor__'
        levels = {f'{pooling}featmap_strides': [8, 16], f'{pooling}finest_scale': 16}
        cfg = make_tiny_config(method, shapes, **options, **levels, **extra_options)
        cfg.model.detector.test_cfg.rcnn.max_per_img = 20
    return write_run(cfg, directory)


def write_run(cfg, directory, classes=CLASSES):
    """Write a run of `cfg` with random head weights, and return its directory."""
    cfg.data.scale = (128, 96)
    model = make_tiny_model(cfg)
    for name, parameter in model.named_parameters():
        if '_head.' in name and parameter.ndim > 1:
            gain = 0.2 if 'rpn' in name or 'retina_reg' in name else 1.5
            torch.nn.init.normal_(parameter, std=gain / parameter[0].numel() ** 0.5)
        elif name.endswith('_cls.bias'):
            torch.nn.init.zeros_(parameter)
    directory.mkdir(parents=True, exist_ok=True)
    meta = dict(config=cfg.to_dict(), dataset_meta=dict(classes=classes))
    write_checkpoint(directory / 'iter_1.pth', dict(meta=meta, state_dict=model.state_dict()))
    return directory
