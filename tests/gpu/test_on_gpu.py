"""What only a GPU can show. `benchmarks/gpu_check.sh` runs these."""

import warnings
from copy import deepcopy

import pytest
import torch

from mmssod.apis.train import build_runner, train_detector
from mmssod.config.load import load_config
from mmssod.datasets.loader import iter_batches
from mmssod.models.task_modules import assignment
from tests.engine import faults  # noqa: F401
from tests.tiny import make_tiny_batch, make_tiny_config, make_tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')


@pytest.mark.parametrize('use_triton', [False, True])
def test_losses_and_gradients_match_cpu(shapes, monkeypatch, use_triton):
    def make_descending_keys(like):
        return torch.linspace(0.99, 0, like.shape[1], device=like.device).expand(like.shape)

    monkeypatch.setattr(assignment, 'generate_random_keys', make_descending_keys)
    cfg = make_tiny_config('combined', shapes, model__terms__contrast__jitter=0)
    cfg.model.triton_kernels = use_triton
    on_cpu = make_tiny_model(cfg)
    with torch.no_grad():  # Large score margins, so that rounding cannot reorder the boxes.
        for detector in (on_cpu.student, on_cpu.teacher):
            detector.rpn_head.rpn_cls.weight.normal_(0, 1)
            detector.roi_head.bbox_head.fc_cls.weight.normal_(0, 0.3)
    batch, results = make_tiny_batch(cfg, on_cpu), []
    for model in (deepcopy(on_cpu).cuda(), on_cpu):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            losses = model.loss(batch).losses
            sum(losses.values()).backward()
        results.append((dict(losses), [parameter.grad for parameter in model.student.parameters()]))
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-3, check_device=False)


@pytest.mark.parametrize('optimizer', [dict(type='AdamW'), dict(type='SGD', momentum=0.9)])
@pytest.mark.parametrize('dtype', [None, 'bfloat16', 'float16'])
def test_every_module_trains_resumes_and_scores(shapes, tmp_path, dtype, optimizer):
    cfg = make_tiny_config('combined', shapes, tmp_path, train_dataloader__num_workers=2)
    cfg.optim_wrapper.optimizer = dict(optimizer, lr=1e-3)
    if dtype:
        cfg.optim_wrapper.update(type='AmpOptimWrapper', dtype=dtype)
    assert train_detector(deepcopy(cfg))['step'] == 6
    cfg.resume, cfg.train_cfg.max_iters = True, 24
    assert train_detector(cfg)['step'] == 24
    # float16 skips its first steps, while the loss scale calibrates.
    assert torch.load(tmp_path / 'iter_24.pth')['state_dict']['teacher_age'] > 5


@pytest.mark.parametrize(
    'method', ['recommended', 'soft_teacher', 'unbiased_teacher', 'ma_gcp', 'ocl_rupl']
)
def test_step_has_few_host_synchronizations(shapes, tmp_path, method):
    runner = build_runner(
        make_tiny_config(method, shapes, tmp_path, model__burn_in=0, model__triton_kernels=True)
    )
    runner.call_hook('before_train')
    batches = iter_batches(runner.train_loop.dataloader)
    runner.train_loop.run_iter(batches)
    with warnings.catch_warnings(record=True) as sync_warnings:
        warnings.simplefilter('always')
        torch.cuda.set_sync_debug_mode('warn')
        try:
            runner.train_loop.run_iter(batches)
        finally:
            torch.cuda.set_sync_debug_mode('default')
    call_sites = [
        f'{sync_warning.filename}:{sync_warning.lineno}'
        for sync_warning in sync_warnings
        if 'called a synchronizing' in str(sync_warning.message)
    ]
    # Reading the previous step's status waits on an event, which this mode does not report.
    assert len(call_sites) <= (8 if method in ('ma_gcp', 'ocl_rupl') else 1), call_sites
    assert runner.train_loop.last_result.is_deferred


@pytest.mark.parametrize('optimizer', [dict(type='AdamW'), dict(type='SGD', momentum=0.9)])
def test_non_finite_step_preserves_state(shapes, tmp_path, optimizer):
    fault = dict(type='NonFiniteLossTerm', steps=[3], kind='gradient')
    options = dict(train_cfg__max_iters=4, default_hooks__checkpoint__interval=3)
    cfg = make_tiny_config('recommended', shapes, tmp_path, model__terms__fault=fault, **options)
    cfg.optim_wrapper.optimizer = dict(optimizer, lr=1e-3)
    train_detector(cfg)
    contents = [torch.load(tmp_path / f'iter_{step}.pth') for step in (3, 4)]
    states = [(content['state_dict'], content['optimizer']['state']) for content in contents]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_cuda_graphs_train_with_accumulation(shapes, tmp_path):
    cfg = make_tiny_config('soft_teacher', shapes, tmp_path, optim_wrapper__accumulative_counts=2)
    cfg.compile = dict(backend='cudagraphs', canvas_step=256, dynamic=False)
    train_detector(cfg)
    assert torch.load(tmp_path / 'iter_6.pth')['state_dict']['teacher_age'] == 5


@pytest.mark.parametrize('name', ['retinanet', 'fcos_ocl_rupl'])
def test_one_stage_detectors_train(shapes, tmp_path, name):
    cfg = make_tiny_config('soft_teacher', shapes, tmp_path)
    cfg.model = load_config(f'mmssod::small/{name}.py', {'model.burn_in': 2}).model
    cfg.model.detector.backbone.init_cfg = None
    train_detector(cfg)
    assert torch.load(tmp_path / 'iter_6.pth')['state_dict']['teacher_age'] == 5
