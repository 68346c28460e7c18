"""Stateful filters and terms resume exactly, and are consistent across ranks."""

import multiprocessing

import torch
import torch.distributed as dist

from mmssod.apis.train import train_detector
from tests.models.filters.helpers import (
    apply_filter,
    build_self_threshold_filter,
    compute_reference_masks,
)
from tests.tiny import make_tiny_config


def test_resumed_run_matches_uninterrupted_run(shapes, tmp_path):
    def train_and_load_state_dict(run_name, **options):
        cfg = make_tiny_config(
            'soft_teacher',
            shapes,
            tmp_path / run_name,
            model__filters__cls__quota=dict(type='SelfThresholdFilter', window=5),
            model__filters__reg__nesting=dict(type='NestingFilter'),
            model__filters__reg__presence=dict(type='PresenceFilter', window=5, floor=0.1),
            model__terms__mix=dict(type='PseudoMixing', cache_size=3),
            model__terms__align=dict(type='PrototypeAlignment'),
            default_hooks__checkpoint__interval=4,
            default_hooks__checkpoint__max_keep_ckpts=-1,
            **options,
        )
        train_detector(cfg)
        return torch.load(tmp_path / run_name / 'iter_6.pth')['state_dict']

    uninterrupted = train_and_load_state_dict('uninterrupted')
    resumed = train_and_load_state_dict(
        'resumed', resume=str(tmp_path / 'uninterrupted/iter_4.pth')
    )
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)
    cached = uninterrupted['terms.mix.cache._extra_state']
    assert len(cached) == 3 and any(len(labels) for *_, labels in cached)
    assert uninterrupted['filters.cls.quota.annotated'][-1] == 4 * 2


LABELED = [[[(0, 1.0), (0, 1.0)]], [[(1, 1.0)]]]  # by rank
UNLABELED = [  # by step and rank; rank 1 has no box in the first step
    [[[(0, 0.875), (0, 0.5), (0, 0.375)], [(1, 0.25), (0, 0.125)]], [[]]],
    [[[(0, 0.25)], [(1, 0.125), (0, 0.625)]], [[(0, 0.75), (1, 0.5), (1, 0.375), (0, 0.1875)]]],
]


def _run_rank(rank, output_directory):
    torch.set_num_threads(1)  # A forked process does not inherit OpenMP threads.
    dist.init_process_group('gloo', f'file://{output_directory}/store', rank=rank, world_size=2)
    box_filter = build_self_threshold_filter(window=4)
    masks = [apply_filter(box_filter, LABELED[rank], batches[rank]) for batches in UNLABELED]
    torch.save((masks, box_filter.state_dict()), output_directory / f'{rank}.pth')


def test_thresholds_are_computed_over_all_ranks(tmp_path):
    context = multiprocessing.get_context('fork')
    processes = [
        context.Process(target=_run_rank, args=(rank, tmp_path), daemon=True) for rank in (0, 1)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    (rank0_masks, state), (rank1_masks, other_state) = (
        torch.load(tmp_path / f'{rank}.pth') for rank in (0, 1)
    )
    torch.testing.assert_close(state, other_state, rtol=0, atol=0)
    seen = []
    for step, (rank0_images, rank1_images) in enumerate(UNLABELED):
        seen += rank0_images + rank1_images
        expected = compute_reference_masks(
            LABELED[0] + LABELED[1], seen[-4:], rank0_images + rank1_images, share=1
        )
        assert rank0_masks[step] + rank1_masks[step] == expected
