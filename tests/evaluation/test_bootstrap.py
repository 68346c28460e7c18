from dataclasses import replace

import numpy as np
import pytest

from mmssod.data.detections import Detections
from mmssod.errors import UserError
from mmssod.evaluation import CocoAP, VocAP, paired_interval
from tests.evaluation.reference import make_detections, make_image_set, make_random_scene


def resample_images(truth, detections, indices):
    parts = [detections[detections.images == index] for index in indices]
    parts = [
        replace(part, images=np.full(len(part), new_index)) for new_index, part in enumerate(parts)
    ]
    return truth.select(indices), Detections.concatenate(parts)


@pytest.mark.parametrize('evaluator', [CocoAP(), VocAP(), VocAP('area')])
def test_paired_interval_matches_naive_bootstrap(evaluator):
    truth, detections_a = make_random_scene(3, images=8, objects=3)
    detections_b = detections_a[::2]

    def compute_gain(indices):
        metrics_a, metrics_b = (
            evaluator(*resample_images(truth, detections, indices))
            for detections in (detections_a, detections_b)
        )
        return [metrics_a[name] - metrics_b[name] for name in ('AP', 'AP50')]

    gains = [compute_gain(indices) for indices in np.random.RandomState(5).randint(8, size=(12, 8))]
    expected = np.vstack([compute_gain(range(8)), np.percentile(gains, [2.5, 97.5], axis=0)]).T
    result = paired_interval(
        truth, detections_a, detections_b, seed=5, evaluator=evaluator, resamples=12
    )
    actual = [[result[name][key] for key in ('gain', 'low', 'high')] for name in ('AP', 'AP50')]
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_gain_is_zero_over_same_model_and_positive_over_empty_detections():
    truth, detections = make_random_scene(0, images=30)
    assert paired_interval(truth, detections, detections)['AP'] == {'gain': 0, 'low': 0, 'high': 0}
    result = paired_interval(truth, detections, make_detections())['AP50']
    assert 0 < result['low'] < result['gain'] < result['high']


def test_resamples_without_ground_truth_are_excluded():
    box = (0, 0, 9, 9)
    truth = make_image_set([box], [0], [1, 0, 0])
    result = paired_interval(truth, make_detections((0, 0, 0.9, box)), make_detections())
    assert result['AP'] == pytest.approx({'gain': 1, 'low': 1, 'high': 1})
    with pytest.raises(UserError, match='no ground-truth boxes'):
        paired_interval(make_image_set([], [], [0]), make_detections(), make_detections())
