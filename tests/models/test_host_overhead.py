"""A fast GPU is host-bound: operator calls and synchronizations must not grow with the batch."""

import pytest
import torch

from benchmarks.speed.operator_counter import count_operations
from mmssod.apis.train import build_runner
from mmssod.models import View
from mmssod.models.task_modules import nms
from tests.tiny import make_tiny_batch, make_tiny_config, make_tiny_model


def test_counter_detects_each_kind_of_host_synchronization():
    values = torch.arange(4.0)

    def synchronize():
        values[values > 1], values.nonzero(), float(values[0]), values.tolist(), values * 2

    assert count_operations(synchronize)['synchronizations'] == 4


@pytest.mark.parametrize('method', ['soft_teacher', 'recommended'])
def test_operator_count_is_independent_of_batch_size(shapes, method):
    cfg = make_tiny_config(method, shapes)
    model = make_tiny_model(cfg)

    def count_step_operations(batch_size):
        batch = make_tiny_batch(cfg, model, labeled=range(batch_size), unlabeled=range(batch_size))
        model.loss(batch)  # Fills the anchor cache.
        model.zero_grad()
        return count_operations(lambda: sum(model.loss(batch).losses.values()).backward())

    small_batch, large_batch = count_step_operations(2), count_step_operations(6)
    assert large_batch['operator_calls'] == small_batch['operator_calls']
    assert large_batch['synchronizations'] == small_batch['synchronizations']


@pytest.mark.parametrize(
    ('method', 'use_triton', 'limit'),
    [
        ('soft_teacher', True, 2),
        ('unbiased_teacher', True, 2),
        ('recommended', True, 2),
        ('soft_teacher', False, 15),
    ],
)
def test_step_has_few_host_synchronizations(shapes, tmp_path, method, use_triton, limit):
    options = dict(model__burn_in=0, model__triton_kernels=use_triton)
    runner = build_runner(make_tiny_config(method, shapes, tmp_path, **options))
    runner.call_hook('before_train')
    batches = iter(list(runner.train_loop.dataloader))
    for _ in range(2):  # Only a step after the first reads its predecessor's status.
        counts = count_operations(lambda: runner.train_loop.run_iter(batches))
    assert counts['synchronizations'] <= limit, counts['sync_counts']


def test_nms_splits_a_large_batch_in_halves(monkeypatch):
    corners, masks = torch.rand(4, 2, 20, 2) * 9, []
    arguments = torch.cat([corners, corners + 9], dim=3), torch.rand(4, 2, 20), 0.5, 20
    monkeypatch.setattr(nms, 'MAX_BOXES_PER_CALL', 80)
    counts = count_operations(lambda: masks.append(nms.compute_padded_nms_mask(*arguments)))
    assert counts['sync_counts']['nms'] == 2
    assert torch.equal(masks[0], nms.compute_padded_nms_mask(*arguments))


@pytest.mark.parametrize('channels_last', [True, False])
def test_channels_last_sets_memory_format(shapes, channels_last):
    cfg = make_tiny_config('soft_teacher', shapes, model__channels_last=channels_last)
    model = make_tiny_model(cfg)
    view = View.from_batch(make_tiny_batch(cfg, model)['views']['weak'], model.data_preprocessor)
    for detector in (model.student, model.teacher):
        assert detector.extract_feat(view.images)[0].is_contiguous() != channels_last
