"""Tiny detector configs, models and batches for tests that step in milliseconds."""

from functools import cache

import pytest
import torch

from mmssod.compat.configs import get_config_directory
from mmssod.config.load import load_config
from mmssod.data.load import load_data
from mmssod.datasets import BatchPlan, ViewDataset
from mmssod.datasets.views import Views
from mmssod.engine.checkpoint.loading import build_model


@cache
def load_packaged_config(name):
    return load_config(get_config_directory() / name)


def make_tiny_config(method, root, work_dir=None, **options):
    """Return `configs/small/<method>.py` with the demo's detector and data, and six steps.

    The first two steps are burn-in. The thresholds are low enough for an untrained teacher to pass.
    `options` are `--cfg-options` overrides, with `__` for the dot.
    """
    cfg, demo = (
        load_packaged_config(f'small/{method}.py').__deepcopy__({}),
        load_packaged_config('demo.py').__deepcopy__({}),
    )
    method_detector, detector = cfg.model.detector, demo.model.detector
    sizes = {key: detector.roi_head.bbox_head[key] for key in ('in_channels', 'roi_feat_size')}
    detector.roi_head.bbox_head = {
        **method_detector.roi_head.bbox_head,
        **sizes,
        'fc_out_channels': 32,
    }
    detector.train_cfg.rpn = method_detector.train_cfg.rpn
    detector.test_cfg.rcnn.max_per_img = 5
    detector.backbone.base_channels, detector.neck.in_channels = 8, [16, 32]
    cfg.model.update(detector=detector, burn_in=2)
    for filters in (cfg.model.get('filters') or {}).values():
        for name, filter_cfg in (filters or {}).items():
            if filter_cfg and 'thr' in filter_cfg:
                filter_cfg['thr'] = 0.1 if name == 'score' else 100.0
    cfg.data, cfg.val_evaluator, cfg.work_dir = demo.data, demo.val_evaluator, str(work_dir)
    cfg.data.root = str(root)
    cfg.train_cfg = dict(max_iters=6, val_interval=None)
    cfg.train_dataloader.batch_size = 4
    cfg.param_scheduler = [dict(type='LinearLR', start_factor=0.1, end=4)]
    cfg.merge_from_dict({key.replace('__', '.'): value for key, value in options.items()})
    return cfg


def skip_if_bfloat16_backward_is_unsupported():
    """Skip the calling test on CPUs where oneDNN has a bfloat16 forward pass but no backward."""
    convolution = torch.nn.Conv2d(8, 8, 3, dtype=torch.bfloat16)
    try:
        convolution(torch.ones(2, 8, 32, 32, dtype=torch.bfloat16)).sum().backward()
    except RuntimeError as error:
        pytest.skip(f'no bfloat16 backward pass on this CPU: {error}')


def make_tiny_model(cfg, seed=0):
    torch.manual_seed(seed)
    model = build_model(cfg.model, load_data(cfg.data, ['val']).classes)
    model.init_weights()
    return model.train()


def make_tiny_batch(cfg, model, seed=0, labeled=(0, 1), unlabeled=(0, 1)):
    dataset = ViewDataset(load_data(cfg.data), Views(cfg.views, model.views), cfg.data.scale)
    return dataset[BatchPlan(0, True, (seed, 0, 0), list(labeled), list(unlabeled))]
