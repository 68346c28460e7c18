"""Paper configs by short name, and overrides that reduce a step to milliseconds."""

import re
from copy import deepcopy
from functools import cache

from mmssod.compat.configs import get_config_directory
from mmssod.config.load import load_config

CONFIG_ROOT = get_config_directory()
PAPER_DIRECTORIES = (
    'soft_teacher',
    'unbiased_teacher',
    'ma_gcp',
    'ocl_rupl',
    'stac',
    'supervised',
    'combined',
)
PAPER_CONFIGS = {
    path.stem.replace('_faster-rcnn_r50', ''): path
    for directory in PAPER_DIRECTORIES
    for path in sorted((CONFIG_ROOT / directory).glob('*.py'))
}
TINY_OVERRIDES = {
    'model.detector.backbone.depth': 18,
    'model.detector.backbone.base_channels': 8,
    'model.detector.backbone.init_cfg': None,
    'model.detector.neck.in_channels': [8, 16, 32, 64],
    'model.detector.neck.out_channels': 8,
    'model.detector.rpn_head.in_channels': 8,
    'model.detector.rpn_head.feat_channels': 8,
    'model.detector.roi_head.bbox_roi_extractor.out_channels': 8,
    'model.detector.roi_head.bbox_head.in_channels': 8,
    'model.detector.roi_head.bbox_head.fc_out_channels': 16,
    'model.detector.train_cfg.rpn_proposal.max_per_img': 40,
    'model.detector.test_cfg.rpn.max_per_img': 10,
    'model.detector.test_cfg.rcnn.max_per_img': 5,
    'model.detector.test_cfg.rcnn.score_thr': 0.001,
    'model.burn_in': 1,
    'data.scale': (64, 48),
    'train_cfg.max_iters': 3,
    'train_dataloader.batch_size': 4,
    'train_dataloader.num_workers': 0,
    'val_dataloader.num_workers': 0,
    'val_dataloader.batch_size': 20,
    'default_hooks.logger.interval': 1,
}
load_cached_config = cache(load_config)


def load_paper_config(name):
    return deepcopy(load_cached_config(PAPER_CONFIGS[name]))


def shrink_config(cfg, root, work_dir=None):
    """Set one burn-in step and two more, with thresholds that an untrained teacher passes."""
    cfg.merge_from_dict({**TINY_OVERRIDES, 'data.root': str(root), 'work_dir': str(work_dir)})
    for filters in (cfg.model.get('filters') or {}).values():
        for name, filter_cfg in (filters or {}).items():
            if filter_cfg:
                filter_cfg['thr'] = 0.001 if name in ('score', 'iou') else 100.0
    if contrast := cfg.model.terms.get('contrast'):
        contrast['min_score'] = 0.001
    return cfg


def extract_code_blocks(markdown_path, language):
    return re.findall(
        rf'```{language}\n(.*?)```', markdown_path.read_text(encoding='utf-8'), re.DOTALL
    )
