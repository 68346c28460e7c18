"""The configs of configs/detectors, shrunk to step in milliseconds."""

import torch
from mmdet.registry import MODELS

from mmssod.models import View
from mmssod.models.detectors.detector_config import set_num_classes
from tests.tiny import load_packaged_config, make_tiny_batch, make_tiny_config, make_tiny_model

CHANNELS = 16
DETECTOR_CONFIGS = {
    'fcos': 'detectors/unbiased-teacher_fcos_r50_coco-10p.py',
    'fcos_ocl_rupl': 'detectors/ocl-rupl_fcos_r50_coco-10p.py',
    'retinanet': 'detectors/unbiased-teacher_retinanet_r50_coco-10p.py',
    'cascade': 'detectors/unbiased-teacher_cascade-rcnn_r50_coco-10p.py',
    'detr': 'detectors/unbiased-teacher_dab-detr_r50_coco-10p.py',
    # Hard example mining is outside the two-stage adapter's fast path.
    'ohem': 'unbiased_teacher/unbiased-teacher_faster-rcnn_r50_coco-10p.py',
}
SIZE_OVERRIDES = {
    **dict.fromkeys(('in_channels', 'out_channels', 'feat_channels', 'embed_dims'), CHANNELS),
    **dict.fromkeys(('fc_out_channels', 'feedforward_channels', 'num', 'num_queries'), 32),
    **dict(stacked_convs=1, num_layers=2, num_heads=2, num_feats=CHANNELS // 2),
    **dict(nms_pre=40, max_per_img=20),
}


def _apply_size_overrides(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if key in SIZE_OVERRIDES:
            node[key] = SIZE_OVERRIDES[key]
        elif isinstance(value, dict | list):
            _apply_size_overrides(value)


def make_detector_config(name, root, work_dir=None, thr=0.001, **options):
    """Like `make_tiny_config`, with the model and optimizer of `name` and score threshold `thr`."""
    cfg = make_tiny_config('unbiased_teacher', root, work_dir)
    recipe = load_packaged_config(DETECTOR_CONFIGS[name]).__deepcopy__({})
    cfg.model, cfg.optim_wrapper, cfg.model.burn_in = recipe.model, recipe.optim_wrapper, 2
    detector = cfg.model.detector
    _apply_size_overrides(detector)
    detector.backbone.update(depth=18, base_channels=4, init_cfg=None, zero_init_residual=False)
    detector.neck.in_channels = [4 * 2**stage for stage in detector.backbone.out_indices]
    if name.startswith('fcos'):
        detector.bbox_head.norm_cfg = dict(type='GN', num_groups=4)
    if name == 'ohem':
        detector.train_cfg.rcnn.sampler.type = 'OHEMSampler'
    if 'score_thr' in detector.test_cfg:
        detector.test_cfg.score_thr = 0.001
    for filters in cfg.model.filters.values():
        for key, filter_cfg in filters.items():
            filter_cfg['thr'] = thr if key == 'score' else 100.0
    if 'contrast' in cfg.model.terms:
        cfg.model.terms.contrast.update(min_score=thr, hidden_channels=CHANNELS)
    cfg.merge_from_dict({key.replace('__', '.'): value for key, value in options.items()})
    return cfg


@torch.no_grad()
def make_randomized_model(cfg):
    """Build a model with random norm statistics and dense head weights, for varied outputs."""
    model = make_tiny_model(cfg)
    for name, layer in model.student.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(1, 3)
        elif isinstance(layer, torch.nn.Conv2d) and name.startswith('bbox_head'):
            layer.weight.normal_(0, 0.1)
            if layer.bias is not None:
                layer.bias.fill_(1.0 if name.endswith('conv_reg') else 0)
    model.teacher.load_state_dict(model.student.state_dict())
    return model


def make_mmdet_detector(cfg, model):
    """Build the MMDetection detector with the student's weights, without the sigma branch."""
    detector, _ = set_num_classes(cfg.model.detector, model.num_classes)
    if detector.get('bbox_head', {}).get('type') == 'UncertaintyFCOSHead':
        detector.bbox_head.type = 'FCOSHead'
    with MODELS.switch_scope_and_registry('mmdet'):
        reference = MODELS.build(detector)
    weights = model.student.state_dict()
    reference.load_state_dict({key: weights[key] for key in weights if 'conv_sigma' not in key})
    return reference.train()


def make_student_adapter(cfg, model, dtype=torch.float32):
    """Return the student's adapter on three labeled images of different sizes."""
    arrays = make_tiny_batch(cfg, model, labeled=(0, 1, 2))['views']['labeled']
    return model.adapter(model.student, View.from_batch(arrays, model.data_preprocessor), dtype)
