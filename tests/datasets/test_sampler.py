from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmssod.data.image_set import ImageSet, PackedPaths
from mmssod.datasets import TwoSourceSampler
from mmssod.errors import UserError


def make_image_set(count, shapes=((4, 3),)):
    sizes = np.resize(np.array(shapes, np.int32), (count, 2))
    return ImageSet(PackedPaths(['a'] * count), sizes, np.arange(count), np.zeros(count + 1, int))


def sample_plans(labeled=7, unlabeled=30, batch_size=4, max_iters=20, start=0, **options):
    sources = make_image_set(labeled), make_image_set(unlabeled, [(4, 3), (3, 4)])
    sampler = TwoSourceSampler(*sources, batch_size, max_iters, **options)
    sampler.start = start
    return list(sampler)


@given(
    labeled=st.integers(1, 9),
    unlabeled=st.integers(1, 40),
    batch_size=st.integers(1, 6),
    ratio=st.tuples(st.integers(1, 3), st.integers(1, 5)),
    world_size=st.integers(1, 4),
)
def test_sampler_covers_images_evenly_at_source_ratio(
    labeled, unlabeled, batch_size, ratio, world_size
):
    options = dict(source_ratio=ratio, world_size=world_size, group_window=1)
    sampled = [
        sample_plans(labeled, unlabeled, batch_size, 40, rank=r, **options)
        for r in range(world_size)
    ]
    counts = np.array(
        [[(len(p.labeled), len(p.unlabeled)) for p in rank_plans] for rank_plans in sampled]
    )
    assert (counts == counts[0]).all() and (counts.sum(-1) == batch_size).all()
    expected = np.arange(1, 41) * batch_size * ratio[0] / sum(ratio)
    assert np.abs(counts[0, :, 0].cumsum() - expected).max() < 1
    for source, size in (('labeled', labeled), ('unlabeled', unlabeled)):
        indices = [
            index
            for rank_plans in sampled
            for plan in rank_plans
            for index in getattr(plan, source)
        ]
        assert np.ptp(np.bincount(indices, minlength=size)) <= 1


def test_source_ratio_holds_on_average_for_indivisible_batch_size():
    sampled = sample_plans(batch_size=2, max_iters=100, source_ratio=(1, 4))
    assert [sum(len(plan[field_index]) for plan in sampled) for field_index in (3, 4)] == [40, 160]


def test_burn_in_samples_only_labeled_images():
    sampled = sample_plans(batch_size=2, source_ratio=(1, 4), labeled_steps=5)
    assert all(len(plan.labeled) == 1 and not plan.unlabeled for plan in sampled[:5])
    assert all(plan.unlabeled for plan in sampled[5:])


def test_aspect_ratio_grouping_preserves_epoch():
    sampled = [plan.unlabeled for plan in sample_plans(unlabeled=128, batch_size=8, max_iters=32)]
    assert Counter(index for batch in sampled for index in batch) == Counter(range(128))
    assert sum(len({index % 2 for index in batch}) > 1 for batch in sampled) <= 2


@given(start=st.integers(0, 59), seed=st.integers(0, 9))
def test_resumed_sampler_yields_same_batches(start, seed):
    options = dict(max_iters=60, batch_size=3, labeled_steps=11, seed=seed)
    assert sample_plans(start=start, **options) == sample_plans(**options)[start:]
    assert sample_plans(**options) != sample_plans(**{**options, 'seed': seed + 1})


def test_resume_does_not_iterate_earlier_steps():
    sampler = TwoSourceSampler(make_image_set(5), make_image_set(1000), 4, 10**15)
    sampler.start = 10**14
    assert [plan.iteration for plan in islice(sampler, 2)] == [10**14, 10**14 + 1]


def test_accumulation_equals_larger_world_size():
    accumulated = sample_plans(accumulation=2)
    for rank in (0, 1):
        rank_plans = sample_plans(world_size=2, rank=rank)
        assert [plan[2:] for plan in accumulated[rank::2]] == [plan[2:] for plan in rank_plans]


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(labeled=0), 'no labeled images'),
        (dict(unlabeled=0), 'no unlabeled images'),
        (dict(source_ratio=(1, 0)), 'samples no unlabeled images'),
        (dict(source_ratio=(0, 1)), 'two numbers'),
        (dict(source_ratio=('a', 1)), 'two numbers'),
        (dict(batch_size=2.5), 'an integer'),
    ],
)
def test_sampler_rejects_invalid_arguments(options, message):
    with pytest.raises(UserError, match=message):
        sample_plans(**options)
