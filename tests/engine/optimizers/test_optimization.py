import json

import pytest
import torch

from mmssod.apis.train import build_runner, train_detector
from mmssod.cli import main
from mmssod.engine.run_directory import RunDirectory
from mmssod.engine.runner.signals import StopRequest
from tests.engine.subprocesses import (
    assert_nested_equal,
    load_checkpoint_state,
    read_log,
    write_config,
)
from tests.tiny import skip_if_bfloat16_backward_is_unsupported


@pytest.mark.parametrize(
    'optimizer',
    [dict(type='SGD', lr=0.01, momentum=0.9, weight_decay=0.1), dict(type='AdamW', lr=1e-3)],
    ids=['SGD', 'AdamW'],
)
def test_updater_matches_reference_optimizer_across_burn_in(make_config, optimizer):
    cfg = make_config('combined', model__burn_in=1, param_scheduler=None, train_cfg__max_iters=3)
    cfg.optim_wrapper.update(clip_grad=dict(max_norm=0.5))
    cfg.optim_wrapper.optimizer = optimizer
    runner = build_runner(cfg)
    actual = {name: p for name, p in runner.model.named_parameters() if p.requires_grad}
    expected = {
        name: p.detach().clone(memory_format=torch.contiguous_format) for name, p in actual.items()
    }
    settings = {key: value for key, value in optimizer.items() if key != 'type'}
    groups = [
        dict(params=[p], lr=settings['lr'] * (0.1 if 'backbone' in name else 1))
        for name, p in expected.items()
    ]
    reference = getattr(torch.optim, optimizer['type'])(groups, **settings, foreach=False)
    for name, parameter in actual.items():
        parameter.register_post_accumulate_grad_hook(
            lambda p, name=name: setattr(expected[name], 'grad', p.grad.contiguous().clone())
        )
    batches = iter(runner.train_loop.dataloader)
    for step in range(3):
        assert runner.updater.step(batches, StopRequest()).values['grad_norm'] > 0.5
        assert all(p.grad is not None for p in expected.values()) == (step > 0)
        torch.nn.utils.clip_grad_norm_(expected.values(), 0.5)
        reference.step()
        reference.zero_grad()
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6, check_stride=False)


def test_amp_approximates_float32_and_emulates_only_explicit_dtype(
    make_config, tmp_path, monkeypatch
):
    skip_if_bfloat16_backward_is_unsupported()

    def train_and_get_losses(name, *flags, has_bfloat16=True):
        monkeypatch.setattr(torch.cpu, '_is_avx512_bf16_supported', lambda: has_bfloat16)
        cfg = make_config(
            'combined', name, default_hooks__logger__interval=1, train_cfg__max_iters=3
        )
        assert main(['train', write_config(cfg), *flags]) == 0
        assert ('uses float32' in read_log(tmp_path / name)) == (name == 'old_cpu')
        return [record['loss'] for record in RunDirectory(cfg.work_dir).read_history('train')]

    full, mixed = train_and_get_losses('full'), train_and_get_losses('amp', '--amp')
    assert mixed != full and mixed[0] == pytest.approx(full[0], rel=0.05) and len(mixed) == 3
    assert not RunDirectory(tmp_path / 'amp').read_history('warning')
    assert train_and_get_losses('old_cpu', '--amp', has_bfloat16=False) == full
    explicit_flags = '--amp', '--cfg-options', 'optim_wrapper.dtype=bfloat16'
    assert train_and_get_losses('explicit', *explicit_flags, has_bfloat16=False) == mixed


def test_loss_scale_calibrates_without_warnings_and_resumes(make_config, tmp_path):
    def train(name, steps):
        amp = dict(type='AmpOptimWrapper', dtype='float16')
        options = dict(train_dataloader__batch_size=2, data__scale=(48, 48), resume=True)
        cfg = make_config(name=name, optim_wrapper=amp, train_cfg__max_iters=steps, **options)
        cfg.model.terms.labeled.weight = 128
        train_detector(cfg)
        return load_checkpoint_state(tmp_path / name, steps)

    uninterrupted = train('uninterrupted', 10)
    assert uninterrupted['loss_scaler']['scale'] <= 2**13  # three overflows in a row, or more
    assert uninterrupted['optimizer']['state'][0]['step'] > 0
    assert not RunDirectory(tmp_path / 'uninterrupted').read_history('warning')
    train('run', 2)
    assert_nested_equal(train('run', 10), uninterrupted)


@pytest.mark.parametrize(
    ('flags', 'batch', 'lr', 'notice_count'),
    [
        ([], 4, 5e-4, 1),
        (['--auto-scale-lr'], 4, 2.5e-4, 0),
        (['--cfg-options', 'optim_wrapper.accumulative_counts=auto'], 8, 5e-4, 0),
    ],
)
def test_batch_size_mismatch_warns_scales_lr_or_accumulates(
    make_config, tmp_path, flags, batch, lr, notice_count
):
    cfg = make_config(
        auto_scale_lr=dict(base_batch_size=8), param_scheduler=None, train_cfg__max_iters=2
    )
    assert main(['train', write_config(cfg), *flags]) == 0
    run_directory = RunDirectory(tmp_path / 'run')
    assert run_directory.read_history('start')[0]['batch_size'] == batch
    assert run_directory.read_history('train')[0]['lr'] == lr
    assert (
        read_log(run_directory.path).count('optim_wrapper.accumulative_counts=auto') == notice_count
    )


def test_baseline_flag_matches_supervised_run(make_config, tmp_path, finished_run):
    cfg = make_config('soft_teacher', data__unlabeled__photos__path='absent')
    assert main(['train', write_config(cfg), '--baseline']) == 0
    assert_nested_equal(
        load_checkpoint_state(tmp_path / 'run_baseline'), load_checkpoint_state(finished_run)
    )


def test_reduced_max_iters_saves_and_evaluates(make_config, tmp_path):
    phases = [dict(type='LinearLR', end=50), dict(type='CosineAnnealingLR', begin=50)]
    cfg = make_config(train_cfg=dict(max_iters=1200, val_interval=400), param_scheduler=phases)
    assert main(['train', write_config(cfg), '--cfg-options', 'train_cfg.max_iters=6']) == 0
    metrics = json.loads((tmp_path / 'run' / 'metrics.json').read_text())
    assert (metrics['step'], metrics['model']) == (6, 'teacher') and 0 <= metrics['AP50'] <= 1
    content = torch.load(tmp_path / 'run' / 'iter_6.pth', weights_only=True)
    assert content['format_version'] == 1
    assert content['meta']['dataset_meta']['classes'] == ('disc', 'square', 'triangle')
