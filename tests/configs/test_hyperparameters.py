"""Every config builds, and each paper's main config has the published hyperparameters."""

import re

import pytest
import torch

from mmssod.data.config import DataConfig
from mmssod.datasets.views import Views
from mmssod.engine.checkpoint.loading import build_model
from tests.configs.papers import (
    CONFIG_ROOT,
    PAPER_DIRECTORIES,
    load_cached_config,
    load_paper_config,
)

# One row per paper. `batch` is the number of (labeled, unlabeled) images on 8 GPUs.
PUBLISHED_HYPERPARAMETERS = {
    'soft-teacher_coco-10p': dict(
        max_iters=180_000,
        milestones=[120_000, 160_000],
        burn_in=0,
        batch=(8, 32),
        ema_decay=0.999,
        thresholds={'cls.score': 0.9, 'reg.score': 0.5, 'reg.jitter': 0.02},
        terms=dict(pseudo=dict(weight=4, reg='reg', rpn_reg='cls', soft_background=True)),
    ),
    'unbiased-teacher_coco-10p': dict(
        max_iters=180_000,
        milestones=[],
        burn_in=2_000,
        batch=(32, 32),
        ema_decay=0.9996,
        thresholds={'cls.score': 0.7},
        terms=dict(pseudo=dict(weight=4, reg=None, rpn_reg=None, soft_background=False)),
    ),
    'stac_coco-10p': dict(
        max_iters=180_000,
        milestones=[120_000, 160_000],
        burn_in=60_000,
        batch=(8, 32),
        ema_decay=1,
        thresholds={'cls.score': 0.9},
        terms=dict(pseudo=dict(weight=2, reg='cls', rpn_reg='cls', soft_background=False)),
    ),
    'ma-gcp_voc': dict(
        max_iters=60_000,
        milestones=[40_000, 50_000],
        burn_in=0,
        batch=(8, 32),
        ema_decay=0.999,
        thresholds={'cls.score': 0.9, 'reg.score': 0.5, 'reg.jitter': 0.02},
        terms=dict(
            pseudo=dict(weight=4, reg='reg', rpn_reg='cls', soft_background=True),
            align=dict(weight=0.8, min_iou=0.5, keep=0.99, similarity='cosine', temperature=1),
        ),
    ),
    # Table 9 and Section 4.4 of the paper.
    'ocl-rupl_coco-10p': dict(
        max_iters=180_000,
        milestones=[],
        burn_in=40_000,
        batch=(32, 32),
        ema_decay=0.9996,
        thresholds={'cls.score': 0.7, 'reg.score': 0.7, 'reg.sigma': 0.5},
        terms=dict(
            pseudo=dict(weight=4, reg='reg', rpn_reg='reg', soft_background=False),
            contrast=dict(weight=0.1, pair_score=0.7, temperature=0.07, jitter=0.06),
        ),
    ),
}
_model_cache = {}


def build_meta_model(cfg):
    """Build the full-size model on the meta device, cached by config regardless of burn-in."""
    key = repr({**cfg.model, 'burn_in': 0})
    if key not in _model_cache:
        with torch.device('meta'):
            _model_cache[key] = build_model(cfg.model, ('cat', 'dog'))
    return _model_cache[key]


@pytest.mark.parametrize(
    'path',
    [path for path in sorted(CONFIG_ROOT.rglob('*.py')) if '_base_' not in path.parts],
    ids=lambda path: str(path.relative_to(CONFIG_ROOT)),
)
def test_config_loads_and_builds(path):
    cfg = load_cached_config(path)
    model = build_meta_model(cfg)
    assert Views(cfg.views, model.views).names == model.views
    assert DataConfig(cfg.data).labeled is not None
    assert cfg.model.burn_in < cfg.train_cfg.max_iters


@pytest.mark.parametrize('name', PUBLISHED_HYPERPARAMETERS)
def test_config_matches_published_hyperparameters(name):
    cfg, expected = load_paper_config(name), PUBLISHED_HYPERPARAMETERS[name]
    model, loader = build_meta_model(cfg), cfg.train_dataloader
    ratio = loader.sampler.source_ratio
    actual = dict(
        max_iters=cfg.train_cfg.max_iters,
        milestones=[step for phase in cfg.param_scheduler for step in phase.get('milestones', [])],
        burn_in=cfg.model.burn_in,
        batch=tuple(8 * loader.batch_size * weight / sum(ratio) for weight in ratio),
        ema_decay=cfg.default_hooks.ema.keep,
        thresholds={
            f'{set_name}.{filter_name}': box_filter.thr
            for set_name, filters in model.filters.items()
            for filter_name, box_filter in filters.items()
        },
        terms={
            term_name: {key: getattr(term, key) for key in expected['terms'][term_name]}
            for term_name, term in model.terms.items()
            if term_name != 'labeled'
        },
    )
    assert actual == expected
    assert cfg.optim_wrapper.optimizer == dict(type='SGD', lr=0.01, momentum=0.9, weight_decay=1e-4)
    assert cfg.auto_scale_lr.base_batch_size == sum(expected['batch'])


@pytest.mark.parametrize('directory', [*PAPER_DIRECTORIES, '.'])
def test_readme_links_every_config_without_broken_links(directory):
    text = (CONFIG_ROOT / directory / 'README.md').read_text(encoding='utf-8')
    links = set(re.findall(r'\]\(([^)#]+)', text))
    assert [link for link in links if not (CONFIG_ROOT / directory / link).exists()] == []
    if directory != '.':
        assert {path.name for path in (CONFIG_ROOT / directory).glob('*.py')} <= links
