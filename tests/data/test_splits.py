import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmssod.data.hold_out import HoldOut
from mmssod.data.image_set import PackedPaths
from mmssod.data.splits import LABELED, UNLABELED, UNUSED, Percent, PerClass, Published
from mmssod.errors import UserError
from tests.evaluation.reference import make_image_set


def make_labeled_images(labels, **columns):
    flat = [label for image_labels in labels for label in image_labels]
    counts = [len(image_labels) for image_labels in labels]
    return make_image_set([(0, 0, 9, 9)] * len(flat), flat, counts, ('a', 'b', 'c'), **columns)


def select_names(split, images, fold=1):
    if isinstance(split, HoldOut):
        flags = split.select_by_rank(images)
    else:
        flags = split(images, fold, np.ones(len(images), bool)) == LABELED
    return {images.paths[index].rpartition('/')[2] for index in np.flatnonzero(flags)}


@pytest.mark.parametrize(
    'count, percent, expected',
    [(1000, 10, 100), (1000, 2.9, 29), (199, 5, 9), (80, 1, 1), (7, 100, 7)],
)
def test_percent_counts_are_exact(count, percent, expected):
    roles = Percent(percent)(make_labeled_images([[0]] * count), 1, np.ones(count, bool))
    assert ((roles == LABELED).sum(), (roles == UNLABELED).sum()) == (expected, count - expected)


def test_fold_follows_documented_hash_order():
    images = make_labeled_images([[0]] * 200)
    for fold in 1, 2:
        order = sorted(
            images.paths, key=lambda name: hashlib.sha256(f'fold {fold}/{name}'.encode()).digest()
        )
        assert select_names(Percent(10), images, fold) == set(order[:20])


@pytest.mark.parametrize('split', [Percent(20), PerClass(3), HoldOut()])
def test_split_is_independent_of_image_order_class_order_and_root(split):
    images = make_labeled_images([[index % 3, index % 2] for index in range(60)])
    other = images.select(np.random.RandomState(0).permutation(60))
    other = replace(
        other,
        paths=PackedPaths(f'/moved/here/{path}' for path in other.paths),
        classes=('C', 'B', 'A'),
        labels=2 - other.labels,
    )
    assert select_names(split, images) == select_names(split, other)


@pytest.mark.parametrize('split', [Percent(30), PerClass(3)])
def test_unusable_images_do_not_lower_the_count(split):
    usable = np.arange(30) < 12
    labeled = split(make_labeled_images([[index % 3] for index in range(30)]), 1, usable) == LABELED
    assert (labeled & usable).sum() == labeled.sum() == 9


def test_per_class_fills_rarest_class_first_and_ignores_difficult_boxes():
    labels = [[0, 1, 2]] * 2 + [[0, 1]] * 2 + [[0]] * 2 + [[2]] * 9
    images = make_labeled_images(labels, difficult=np.arange(21) >= 12)
    for fold in range(5):
        assert select_names(PerClass(2), images, fold) == {f'{index}.jpg' for index in range(6)}
    with pytest.raises(UserError, match="only 2 are left for 'c'"):
        select_names(PerClass(3), images)


@given(
    st.lists(st.sampled_from([[], [0], [0], [0], [0], [1], [2]]), min_size=15), st.integers(0, 9)
)
def test_select_by_rank_holds_out_20_percent_and_covers_every_class(labels, seed):
    images = make_labeled_images(labels)
    is_held_out = HoldOut(seed=seed).select_by_rank(images)
    counts = np.bincount(images.labels, minlength=3)
    assert is_held_out.sum() == round(len(labels) / 5)
    assert set(images.labels[~is_held_out[images.box_images]]) == set(np.flatnonzero(counts >= 1))
    assert set(images.labels[is_held_out[images.box_images]]) == set(np.flatnonzero(counts >= 2))


def test_published_split_matches_file_at_train2017_size(shared_data):
    path = shared_data / 'COCO_supervision.txt'
    count, random = 118_287, np.random.RandomState(0)
    ids, crowd = random.permutation(count) * 5, random.permutation(count) < 1021
    images = make_labeled_images([[0]] * count, ids=ids, crowd=crowd)
    usable = np.ones(count, bool)
    roles = Published(str(path), 10)(images, 3, usable)
    listed = sorted(ids[~crowd])
    expected = {listed[position] for position in json.loads(path.read_text())['10.0']['3']}
    assert set(ids[roles == LABELED]) == expected
    assert [(roles == role).sum() for role in (LABELED, UNLABELED, UNUSED)] == [11726, 105540, 1021]
    # One image fewer would shift the positions without changing any count.
    crowd[np.flatnonzero(~crowd)[0]] = True
    with pytest.raises(UserError, match='117,265 annotated images'):
        Published(str(path), 1)(replace(images, crowd=crowd), 3, usable)


@pytest.mark.parametrize(
    'content, message',
    [
        ('<html>', 'download it again'),
        ('[1]', 'download it again'),
        ('{"5.0": {"1": [0]}}', 'no 10% split: choose a percent from 5'),
        ('{"10.0": {"0": [0]}}', 'no fold 1: choose from 0'),
        ('{"10.0": {"1": [0, 1, 2]}}', 'not made for these 10'),
    ],
)
def test_published_split_rejects_incompatible_file(tmp_path, content, message):
    (tmp_path / 'file.txt').write_text(content)
    with pytest.raises(UserError, match=message):
        select_names(Published(str(tmp_path / 'file.txt'), 10), make_labeled_images([[0]] * 10))
