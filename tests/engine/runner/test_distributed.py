"""Two ranks on gloo."""

import json
import os
import signal

import numpy as np
import torch

from mmssod.apis.train import train_detector
from mmssod.engine.run_directory import RunDirectory
from tests.engine import subprocesses
from tests.engine.subprocesses import (
    assert_nested_equal,
    load_checkpoint_state,
    make_fault_hooks,
    read_log,
    run_ranks,
)

STATE_DUMP_HOOKS = [dict(type='RankStateDumpHook')]


def get_exit_statuses(results):
    assert not any('Traceback' in output for _, output in results), results
    return [status for status, _ in results]


def test_ranks_stay_synchronized_and_resume_bit_identically(make_config, tmp_path):
    """Rank 1 never has a pseudo box, and its fourth step is not finite."""
    counting_filter = dict(type='CallCountingFilter', empty_rank=1)

    def make_faulty_config(name, hooks):
        terms = dict(
            cache=dict(type='ImageCacheTerm'),
            non_finite=dict(type='NonFiniteLossTerm', steps=[3], rank=1),
        )
        filters = dict(cls=dict(count=counting_filter), reg=dict(count=counting_filter))
        return make_config(
            'combined', name, model=dict(terms=terms, filters=filters), custom_hooks=hooks
        )

    assert get_exit_statuses(run_ranks(make_faulty_config('uninterrupted', STATE_DUMP_HOOKS))) == [
        0,
        0,
    ]
    first, second = (torch.load(tmp_path / 'uninterrupted' / f'rank_{rank}.pt') for rank in (0, 1))
    caches = [state.pop('terms.cache._extra_state')['images'][0] for state in (first, second)]
    assert not torch.equal(*caches)
    assert_nested_equal(second, first)
    assert first['terms.align.prototypes.seen'].any() and first['teacher_age'] == 4
    run_directory = RunDirectory(tmp_path / 'uninterrupted')
    assert run_directory.read_history('train')[-1]['kept/cls.count'] > 0
    [warning] = run_directory.read_history('warning')
    assert 'Step 4 is skipped: a non-finite loss (non_finite)' in warning['message']

    stopped = run_ranks(make_faulty_config('run', make_fault_hooks('SIGTERM', 2, rank=1)))
    assert get_exit_statuses(stopped) == [143, 143] and 'iter_3.pth' in stopped[1].output
    assert get_exit_statuses(run_ranks(make_faulty_config('run', []), '--resume')) == [0, 0]
    assert_nested_equal(
        load_checkpoint_state(tmp_path / 'run'), load_checkpoint_state(tmp_path / 'uninterrupted')
    )


def test_accumulating_two_batches_equals_two_ranks(make_config, tmp_path):
    options = dict(
        model__detector__backbone__norm_eval=True,
        optim_wrapper__optimizer=dict(type='SGD', lr=1e-3, momentum=0.9, _delete_=True),
        train_cfg__max_iters=4,
    )
    assert get_exit_statuses(run_ranks(make_config('soft_teacher', 'ranks', **options))) == [0, 0]
    train_detector(make_config('soft_teacher', optim_wrapper__accumulative_counts=2, **options))
    ranks, single_process = (load_checkpoint_state(tmp_path / name, 4) for name in ('ranks', 'run'))
    torch.testing.assert_close(
        single_process['state_dict'], ranks['state_dict'], rtol=1e-5, atol=1e-7
    )
    momenta = (state['optimizer']['state'] for state in (single_process, ranks))
    torch.testing.assert_close(*momenta, rtol=1e-3, atol=1e-4)


def test_remaining_rank_saves_and_exits_when_peer_is_killed(make_config, tmp_path):
    results = run_ranks(make_config(custom_hooks=make_fault_hooks('SIGKILL', 3, rank=1)))
    assert get_exit_statuses(results) == [1, -signal.SIGKILL]
    assert 'Another rank has stopped' in results[0].output
    assert RunDirectory(tmp_path / 'run').list_checkpoint_steps() == [3]

    train_detector(make_config(resume=True))
    message = 'The run moves from 2 to 1 ranks. A step had 8 images and now has 4'
    assert message in read_log(tmp_path / 'run')


def test_error_on_one_rank_is_reported_by_all(make_config):
    results = run_ranks(make_config(custom_hooks=make_fault_hooks('fill disk', 5)))
    assert get_exit_statuses(results) == [1, 1]
    assert all('iter_6.pth could not be written' in output for _, output in results)


def test_ranks_with_different_checkpoints_are_rejected(make_config, tmp_path, finished_run):
    (tmp_path / 'other').mkdir()
    os.symlink(finished_run / 'iter_4.pth', tmp_path / 'other' / 'iter_4.pth')
    env = dict(WORLD_SIZE='2', MASTER_ADDR='127.0.0.1', MASTER_PORT=subprocesses.find_free_port())
    results = subprocesses.run_commands(
        [
            (
                ['train', subprocesses.write_config(make_config(name=name)), '--resume'],
                dict(env, RANK=str(rank)),
            )
            for rank, name in enumerate(['run', 'other'])
        ]
    )
    assert get_exit_statuses(results) == [1, 1] and 'different checkpoints' in results[0].output


def test_images_skipped_by_any_rank_are_reported_once(make_config, tmp_path, shapes_copy):
    """The two ranks also share a single labeled image and a single validation image."""
    for name in ('labeled.json', 'val.json'):
        coco = json.loads((shapes_copy / name).read_text())
        boxes = [box for box in coco['annotations'] if box['image_id'] == 1]
        coco.update(images=coco['images'][:1], annotations=boxes)
        (shapes_copy / name).write_text(json.dumps(coco))
    corrupt_paths = [shapes_copy / 'unlabeled' / f'000{index}.jpg' for index in (2, 7)]
    for path in corrupt_paths:
        path.write_text('not an image')
    cfg = make_config('soft_teacher', root=shapes_copy, model__burn_in=0)
    assert get_exit_statuses(run_ranks(cfg)) == [0, 0]
    reported_paths = [
        record['image'] for record in RunDirectory(tmp_path / 'run').read_history('warning')
    ]
    assert sorted(reported_paths) == list(map(str, corrupt_paths))


def test_slurm_evaluation_matches_single_process(make_config, tmp_path, finished_run):
    scontrol = tmp_path / 'scontrol'
    scontrol.write_text('#!/bin/sh\n[ "$3" = "n[1-2]" ] && printf "127.0.0.1\\nlocalhost\\n"\n')
    scontrol.chmod(0o755)
    env = dict(SLURM_NTASKS='2', SLURM_NODELIST='n[1-2]', SLURM_LOCALID='0')
    env.update(PATH=f'{tmp_path}:{os.environ["PATH"]}', MASTER_PORT=subprocesses.find_free_port())
    argv = [
        'test',
        subprocesses.write_config(make_config()),
        str(finished_run),
        '--launcher',
        'slurm',
    ]
    argv += ['--work-dir', str(tmp_path / 'scores')]
    results = subprocesses.run_commands(
        [(argv, dict(env, SLURM_PROCID=str(rank))) for rank in (0, 1)]
    )
    assert get_exit_statuses(results) == [0, 0]
    ranks, single_process = (
        np.load(f / 'detections.npz') for f in (tmp_path / 'scores', finished_run)
    )
    assert len(single_process['boxes']) > 6
    np.testing.assert_allclose(ranks['boxes'], single_process['boxes'], atol=1e-3)
