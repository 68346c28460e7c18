import numpy as np

from mmssod.curation.selection import compute_uncertainty, iter_selection, preselect_images


def select_all(presences, class_counts, uncertainties=None, embeddings=None, copies=()):
    """Return the whole order. The labeled embedding is the last basis vector."""
    basis = np.eye(len(presences) + 1)
    order = iter_selection(
        np.array(presences, float),
        np.zeros(len(presences)) if uncertainties is None else np.array(uncertainties),
        basis[:-1] if embeddings is None else basis[embeddings],
        basis[-1:],
        np.array(class_counts),
        copies.__contains__,
    )
    return list(order)


def test_rare_class_is_selected_until_the_classes_are_balanced():
    order = select_all([[1, 0]] * 5 + [[0, 1]] * 5 + [[0, 0]], class_counts=[4, 1])
    assert [index for index, _ in order] == [5, 6, 7, 0, 8, 1, 9, 2, 3, 4, 10]


def test_uncertain_images_rank_first_within_class():
    uncertainties = [compute_uncertainty(np.array(scores)) for scores in ([0.99], [0.5], [], [0.8])]
    assert [index for index, _ in select_all([[1]] * 4, [1], uncertainties)] == [1, 3, 0, 2]


def test_near_duplicates_rank_last_and_copies_are_excluded():
    order = select_all([[0, 1]] * 4 + [[1, 0]], [50, 0], embeddings=[-1, 0, 0, 1, 2], copies=[3])
    assert order == [(1, False), (4, False), (0, True), (2, True)]


def test_preselection_keeps_top_images_of_rare_class():
    scores = np.random.default_rng(0).uniform(size=(1000, 2)) * (1, 0.01)
    scores[[5, 900], 1] = 0.1
    rows = preselect_images(scores, 20)
    assert len(set(rows)) == 20 and {5, 900} <= set(rows)
    assert preselect_images(scores[:7], 20).tolist() == list(range(7))
