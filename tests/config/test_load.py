import sys
from copy import deepcopy

import pytest
from mmengine import Config

from mmssod.apis.train import build_runner
from mmssod.config.load import load_config
from mmssod.config.overrides import parse_options
from mmssod.engine.checkpoint.resume import format_config_source
from mmssod.errors import UserError
from tests.tiny import make_tiny_config

DETECTOR, PIPELINE = 'model.detector', 'views.strong.pipeline'


@pytest.fixture(scope='module')
def base(shapes, tmp_path_factory):
    return make_tiny_config('combined', shapes, tmp_path_factory.mktemp('run'))


@pytest.fixture
def load_with_overrides(base, monkeypatch):
    """Return a function that applies overrides to `base`, with file parsing mocked."""
    monkeypatch.setattr(Config, 'fromfile', lambda *args, **kwargs: deepcopy(base))
    return lambda overrides: load_config(__file__, parse_options(overrides.split()))


TYPOS = {
    'train_cgf.max_iters=3': 'train_cfg',
    'train_cfg.max_iter=3': 'max_iters',
    'val_cfg.model=both': 'models',
    'train_dataloader.batchsize=3': 'batch_size',
    'train_dataloader.sampler.source_rato=(1,2)': 'source_ratio',
    'val_dataloader.num_worker=0': 'num_workers',
    'val_evaluator.ignore_dificult=True': 'ignore_difficult',
    'optim_wrapper.optimiser.lr=1': 'optimizer',
    'optim_wrapper.optimizer.weight_dekay=1': 'weight_decay',
    'optim_wrapper.clip_grad.maxnorm=1': 'max_norm',
    'optim_wrapper.paramwise_cfg.bias_lr_mul=1': 'bias_lr_mult',
    'optim_wrapper.paramwise_cfg.custom_keys.bakbone.lr_mult=1': 'backbone',
    'optim_wrapper.paramwise_cfg.custom_keys.backbone.lr_mul=1': 'lr_mult',
    'param_scheduler.0.start_facter=0.5': 'start_factor',
    'auto_scale_lr.enabled=True': 'enable',
    'randomness.sed=1': 'seed',
    'env_cfg.dist_cfg.time_out=1': 'timeout',
    'env_cfg.mp_cfg.start_method=fork': 'mp_start_method',
    'visualizer.vis_backend=None': 'vis_backends',
    'custom_imports.import=x': 'imports',
    'data.scael=(64,64)': 'scale',
    'data.labeled.pth=x': 'path',
    'data.unlabeled.photos.paht=x': 'path',
    'data.unlabeled.fotos=None': 'photos',
    'data.vall=None': 'val',
    'views.strog.base=weak': 'strong',
    'views.strong.pipline=None': 'pipeline',
    f'{PIPELINE}.0.shortside=(1,1)': 'short_side',
    'default_hooks.checkpiont.interval=1': 'checkpoint',
    'default_hooks.checkpoint.intervall=1': 'interval',
    'default_hooks.emma=None': 'ema',
    'model.burnin=1': 'burn_in',
    'model.semi_test_cfg.predict=student': 'predict_on',
    'model.terms.psuedo.weight=1': 'pseudo',
    'model.terms.aling=None': 'align',
    'model.terms.align.wieght=1': 'weight',
    'model.terms.align.type=ContrastiveAlignmet': 'ContrastiveAlignment',
    'model.filters.cls.scor.thr=0.5': 'score',
    'model.filters.cls.score.thrr=0.5': 'thr',
    f'{DETECTOR}.backbone.frozen_stage=1': 'frozen_stages',
    f'{DETECTOR}.roi_head.bbox_head.fc_out_channel=8': 'fc_out_channels',
    f'{DETECTOR}.train_cfg.rcnn.sampler.pos_fractoin=0.5': 'pos_fraction',
    f'{DETECTOR}.test_cfg.rcnn.score_thresh=0.5': 'score_thr',
}


@pytest.mark.parametrize('overrides', TYPOS)
def test_misspelled_override_suggests_nearest_key(load_with_overrides, overrides):
    with pytest.raises(UserError, match=f"Did you mean '{TYPOS[overrides]}'"):
        build_runner(load_with_overrides(overrides))


@pytest.mark.parametrize(
    ('overrides', 'message'),
    [
        ('train_cfg.max_iters', 'KEY=VALUE'),
        ('data.scale=(64,64', 'unmatched brackets'),
        ('data.scale=(a,b)', 'two side lengths'),
        ('train_cfg.max_iters=1e3', 'an integer'),
        ('train_cfg.max_iters.x=1', 'max_iters itself'),
        ('train_cfg=None', "has no 'train_cfg'"),
        ('randomness=3', 'must be a dict'),
        ('randomness.seed=-1', 'an integer'),
        ('train_dataloader.num_workers=two', 'an integer'),
        ('train_dataloader.sampler.seed=1', 'set by the run'),
        ('log_level=LOUD', 'cannot be'),
        ('param_scheduler.4.end=1', 'expected an index below'),
        ('param_scheduler.0.by_epoch=True', 'iteration-based'),
        ('param_scheduler.0.start_factor=7', 'cannot be built'),
        ('optim_wrapper.optimizer.lr=-1', 'cannot be built'),
        ('optim_wrapper.optimizer.type=Adamw', "'AdamW'"),
        ('optim_wrapper.clip_grad.norm_type=2', 'max_norm'),
        ('optim_wrapper.accumulative_counts=auto', 'base_batch_size'),
        ('optim_wrapper.dtype=float16', '--amp'),
        ('custom_imports.imports=absent_module', 'absent_module'),
    ],
)
def test_invalid_override_raises_user_error(load_with_overrides, overrides, message):
    with pytest.raises(UserError, match=message):
        build_runner(load_with_overrides(overrides))


def test_override_can_add_new_keys(load_with_overrides):
    overrides = (
        'model.filters.cls.size.min_side=3 model.filters.cls.size.type=SizeFilter '
        'model.terms.contrast=None model.terms.align.keep=0.5 default_hooks.logger.priority=LOW '
        'optim_wrapper.optimizer.eps=0.25 optim_wrapper.clip_grad.max_norm=5 auto_scale_lr=None '
        'optim_wrapper.paramwise_cfg.bias_decay_mult=0 data.unlabeled.more.path=unlabeled '
        f'{DETECTOR}.backbone.norm_cfg.eps=0.125 {DETECTOR}.neck.add_extra_convs=False'
    )
    runner = build_runner(load_with_overrides(overrides))
    model, groups = runner.model, runner.optim_wrapper.optimizer.param_groups
    assert model.filters['cls']['size'].min_side == 3 and 'contrast' not in model.terms
    assert model.student.backbone.bn1.eps == 0.125 and len(runner.data.unlabeled) == 20
    assert groups[0]['eps'] == 0.25 and {group['weight_decay'] for group in groups} == {0, 0.05}


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('trian_cfg = dict(max_iters=3)', "Did you mean 'train_cfg'"),
        ('train_cfg = dict(max_iter=3)', "Did you mean 'max_iters'"),
        ('model = dict(burnin=3)', "Did you mean 'burn_in'"),
        ('model = dict(detector=dict(neck=dict(out_chanels=3)))', 'out_chanels'),
        ('model = dict(detector=dict(test_cfg=dict(rcnn=dict(score_thrr=1))))', "'score_thr'"),
        ('optim_wrapper = dict(optimizer=dict(weight_dekay=3))', "Did you mean 'weight_decay'"),
        ("param_scheduler = dict(_delete_=True, type='LinearLR', ennd=3)", "Did you mean 'end'"),
        ("custom_hooks = [dict(type='EmptyCacheHok')]", "Did you mean 'EmptyCacheHook'"),
        ('model = dict(', 'SyntaxError'),
        ('raise RuntimeError', 'RuntimeError'),
    ],
)
def test_invalid_config_file_raises_user_error(base, tmp_path, text, message):
    (tmp_path / 'base.py').write_text(format_config_source(base))
    (tmp_path / 'custom.py').write_text(f"_base_ = 'base.py'\n{text}\n")
    with pytest.raises(UserError, match=message):
        build_runner(load_config(tmp_path / 'custom.py'))


def test_dumped_config_preserves_key_order_and_strings(base, tmp_path):
    cfg = deepcopy(base)
    cfg.data.classes = ("it's", 'a "b"\n', '{{ fileDirname }}')
    (tmp_path / 'dump.py').write_text(format_config_source(cfg))
    assert repr(load_config(tmp_path / 'dump.py').to_dict()) == repr(cfg.to_dict())


def test_external_config_inherits_recipe_and_imports_sibling_module(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, 'path', list(sys.path))
    (tmp_path / 'sibling_module.py').write_text(
        'from mmdet.registry import MODELS\n'
        'from mmssod.models.filters import Filter\n'
        '@MODELS.register_module()\n'
        'class CustomFilter(Filter):\n'
        '    def __init__(self, strength=1):\n'
        '        super().__init__()\n'
    )
    (tmp_path / 'custom.py').write_text(
        "_base_ = 'mmssod::small/soft_teacher.py'\n"
        "custom_imports = dict(imports=['sibling_module'])\n"
        "model = dict(filters=dict(cls=dict(custom=dict(type='CustomFilter'))))\n"
    )
    cfg = load_config(tmp_path / 'custom.py', {'model.filters.cls.custom.strength': 2}, '/photos')
    assert dict(cfg.model.filters.cls.custom) == dict(type='CustomFilter', strength=2)
    assert (cfg.model.detector.backbone.depth, cfg.data.root) == (18, '/photos')


def test_directory_and_syntax_errors_name_original_path(tmp_path):
    with pytest.raises(UserError, match='is a directory'):
        load_config(tmp_path)
    (tmp_path / 'bad.py').write_text('a = 1\nb = = 2\n')
    with pytest.raises(
        UserError, match=r'bad.py cannot be read: SyntaxError: invalid syntax \(line 2'
    ):
        load_config(tmp_path / 'bad.py')


@pytest.mark.parametrize('line', ["sync_bn = 'torch'", 'test_dataloader = dict(batch_size=7)'])
def test_unsupported_runner_keys_are_rejected(tmp_path, line):
    key, file = line.split()[0], tmp_path / 'my.py'
    file.write_text(f"_base_ = 'mmssod::demo.py'\ndefault_scope = 'mmdet'\n{line}\n")
    with pytest.raises(UserError, match=f"Nothing reads '{key}'.*does not support"):
        load_config(file)
    assert load_config(file, {key: None})[key] is None
