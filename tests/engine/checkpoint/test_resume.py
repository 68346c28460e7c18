import shutil
import signal
from collections import deque

import pytest
import torch

from mmssod.apis.train import build_runner, train_detector
from mmssod.engine.run_directory import RunDirectory
from mmssod.errors import UserError
from tests.engine.faults import ImageCacheTerm
from tests.engine.subprocesses import (
    assert_nested_equal,
    load_checkpoint_state,
    make_fault_hooks,
    read_log,
    run_single_process,
    train_until_sigterm,
)
from tests.tiny import make_tiny_config

SGD = dict(type='SGD', lr=0.002, momentum=0.9, weight_decay=1e-4)
STATEFUL_OPTIONS = dict(
    model__terms__cache=dict(type='ImageCacheTerm'),
    model__filters__cls__count=dict(type='CallCountingFilter'),
)


@pytest.mark.parametrize(
    'options',
    [
        dict(param_scheduler=[dict(type='OneCycleLR', eta_max=1e-3, total_steps=7)]),
        dict(
            optim_wrapper__optimizer=dict(SGD, _delete_=True),
            optim_wrapper__accumulative_counts=2,
            train_dataloader__batch_size=2,
            train_dataloader__sampler__source_ratio=(1, 4),
            param_scheduler=[dict(type='MultiStepLR', milestones=[3, 5])],
        ),
    ],
    ids=['AdamW', 'SGD'],
)
def test_resume_during_and_after_burn_in_is_bit_identical(make_config, tmp_path, options):
    options = dict(options, **STATEFUL_OPTIONS)
    train_detector(make_config('combined', 'uninterrupted', **options))
    for step in (0, 3):
        train_until_sigterm(make_config('combined', resume=True, **options), step)
        assert RunDirectory(tmp_path / 'run').list_checkpoint_steps()[-1] == step + 1
    assert not (tmp_path / 'run' / 'metrics.json').exists()
    train_detector(make_config('combined', resume=True, **options))
    uninterrupted = load_checkpoint_state(tmp_path / 'uninterrupted')
    assert uninterrupted['state_dict']['terms.cache._extra_state']['count'] > 2
    assert_nested_equal(load_checkpoint_state(tmp_path / 'run'), uninterrupted)


def test_resume_after_sigkill_and_sigint_with_workers_is_bit_identical(make_config, tmp_path):
    options = dict(default_hooks__checkpoint__interval=2, **STATEFUL_OPTIONS)
    train_detector(make_config('soft_teacher', 'uninterrupted', **options))

    def run_with_hooks(hooks):
        workers = dict(train_dataloader__num_workers=2, val_dataloader__num_workers=1)
        cfg = make_config('soft_teacher', custom_hooks=hooks, **options, **workers)
        return run_single_process(cfg, '--resume')

    assert run_with_hooks(make_fault_hooks('SIGKILL', 3)).status == -signal.SIGKILL
    status, output = run_with_hooks(make_fault_hooks('Ctrl-C', 4))
    assert status == 130 and 'Stopped by SIGINT' in output and 'Traceback' not in output
    assert RunDirectory(tmp_path / 'run').list_checkpoint_steps() == [2, 4, 5]
    assert run_with_hooks([]).status == 0
    assert_nested_equal(
        load_checkpoint_state(tmp_path / 'run'), load_checkpoint_state(tmp_path / 'uninterrupted')
    )


def test_interrupted_validation_is_repeated_once(make_config, tmp_path):
    train_until_sigterm(make_config(train_cfg__val_interval=2), 2, point='before_val')
    train_until_sigterm(make_config(train_cfg__val_interval=2, resume=True), 4)
    train_detector(make_config(train_cfg__val_interval=2, resume=True))
    assert [record['step'] for record in RunDirectory(tmp_path / 'run').read_history('val')] == [
        2,
        4,
        6,
    ]
    assert 'visualizer' not in read_log(tmp_path / 'run')


def flip_middle_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize(
    'corruption', [lambda content: content[:-100], lambda _: b'', flip_middle_bit]
)
def test_corrupt_checkpoint_is_skipped(make_config, tmp_path, finished_run, corruption):
    newest = shutil.copytree(finished_run, tmp_path / 'run') / 'iter_6.pth'
    newest.write_bytes(corruption(newest.read_bytes()))
    train_detector(make_config(resume=True))
    assert 'iter_6.pth is damaged, so the run continues from step 4' in read_log(newest.parent)
    assert newest.with_suffix('.pth.damaged').exists()
    assert_nested_equal(load_checkpoint_state(newest.parent), load_checkpoint_state(finished_run))


def test_resume_fails_without_changes_if_all_checkpoints_are_corrupt(make_config, tmp_path):
    (tmp_path / 'run').mkdir()
    (tmp_path / 'run' / 'iter_3.pth').write_text('truncated')
    with pytest.raises(UserError, match='Every checkpoint'):
        train_detector(make_config(resume=True))
    assert (tmp_path / 'run' / 'iter_3.pth').read_text() == 'truncated'


def test_full_disk_keeps_last_valid_checkpoint(make_config, tmp_path, finished_run):
    checkpoint_cfg = dict(interval=2, max_keep_ckpts=1)
    cfg = make_config(
        default_hooks__checkpoint=checkpoint_cfg, custom_hooks=make_fault_hooks('fill disk', 5)
    )
    status, output = run_single_process(cfg)
    assert status == 1 and 'Traceback' not in output
    assert 'iter_6.pth could not be written ([Errno 27]' in output
    assert [path.name for path in (tmp_path / 'run').glob('iter_*')] == ['iter_4.pth']
    assert_nested_equal(
        load_checkpoint_state(tmp_path / 'run', 4), load_checkpoint_state(finished_run, 4)
    )


def test_new_run_does_not_overwrite_existing_run(make_config, tmp_path, finished_run):
    work_dir = shutil.copytree(finished_run, tmp_path / 'run')

    def read_files():
        return {path: path.read_bytes() for path in work_dir.rglob('*') if path.is_file()}

    before = read_files()
    for resume in (False, str(work_dir / 'iter_4.pth'), str(finished_run / 'iter_6.pth')):
        with pytest.raises(UserError, match=r'already holds a run, up to iter_6\.pth'):
            train_detector(make_config(resume=resume))
    assert read_files() == before


def test_locked_run_directory_is_rejected(make_config, tmp_path):
    with RunDirectory(tmp_path / 'run').lock():
        status, output = run_single_process(make_config(), '--resume')
    assert status == 1 and 'Another run is using' in output


def test_resume_from_path_continues_in_another_directory(make_config, tmp_path, finished_run):
    train_detector(make_config(resume=str(finished_run / 'iter_4.pth')))
    assert_nested_equal(
        load_checkpoint_state(tmp_path / 'run'), load_checkpoint_state(finished_run)
    )


def test_changed_schedule_is_applied_and_logged(make_config, tmp_path, finished_run):
    shutil.copytree(finished_run, tmp_path / 'run')
    steps = [dict(type='MultiStepLR', milestones=[2], gamma=0.5)]
    changes = dict(optim_wrapper__optimizer__lr=0.25, param_scheduler=steps, train_cfg__max_iters=7)
    train_detector(make_config(resume=True, **changes))
    assert RunDirectory(tmp_path / 'run').read_history('train')[-1]['lr'] == 0.125
    assert 'optim_wrapper.optimizer.lr from 0.0005 to 0.25' in read_log(tmp_path / 'run')


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        (dict(optim_wrapper__optimizer=dict(SGD, _delete_=True)), 'from AdamW to SGD'),
        (dict(train_cfg__max_iters=3), r'past train_cfg\.max_iters'),
        (dict(model__detector__backbone__frozen_stages=1), 'other trainable layers'),
        (dict(model__terms__cache=dict(type='ImageCacheTerm')), 'add --baseline'),
    ],
)
def test_resume_rejects_incompatible_config(make_config, finished_run, changes, message):
    with pytest.raises(UserError, match=message):
        build_runner(make_config(resume=str(finished_run / 'iter_4.pth'), **changes))


def test_resume_restores_generated_seed(make_config, tmp_path):
    train_until_sigterm(make_config(randomness__seed=None), 0)
    seed = torch.load(tmp_path / 'run' / 'iter_1.pth')['meta']['seed']
    assert build_runner(make_config(randomness__seed=None, resume=True)).seed == seed


def test_resume_loads_no_earlier_batch(make_config, tmp_path, finished_run, monkeypatch):
    content = torch.load(finished_run / 'iter_6.pth')
    content['meta']['iter'] = 170_000
    content['meta']['config']['train_cfg']['max_iters'] = 170_002
    torch.save(content, tmp_path / 'late.pth')
    runner = build_runner(
        make_config(resume=str(tmp_path / 'late.pth'), train_cfg__max_iters=170_002)
    )
    dataset, steps = type(runner.train_loop.dataloader.dataset), []
    load = dataset.__getitem__
    monkeypatch.setattr(dataset, '__getitem__', lambda s, p: steps.append(p[0]) or load(s, p))
    runner.fit()
    assert steps == [170_000, 170_001]
    assert runner.param_schedulers[0]._global_step == 8  # restored, not replayed


def test_unserializable_extra_state_is_rejected_at_startup(make_config, monkeypatch):
    monkeypatch.setattr(ImageCacheTerm, 'get_extra_state', lambda self: {'images': deque()})
    with pytest.raises(UserError, match=r'terms\.cache\._extra_state holds a deque'):
        build_runner(make_config(model__terms__cache=dict(type='ImageCacheTerm')))


@pytest.mark.parametrize(
    ('first', 'second', 'remedy'),
    [('supervised', 'soft_teacher', 'add'), ('soft_teacher', 'supervised', 'remove')],
)
def test_resume_rejects_switch_to_or_from_baseline(shapes, tmp_path, first, second, remedy):
    train_detector(make_tiny_config(first, shapes, tmp_path, train_cfg__max_iters=1))
    with pytest.raises(UserError, match=f'{remedy} --baseline'):
        train_detector(make_tiny_config(second, shapes, tmp_path, resume=True))


def test_resume_rejects_new_stateful_term(shapes, tmp_path):
    train_detector(make_tiny_config('soft_teacher', shapes, tmp_path, train_cfg__max_iters=1))
    with pytest.raises(UserError, match=r'it lacks terms\.align'):
        train_detector(make_tiny_config('ma_gcp', shapes, tmp_path, resume=True))
