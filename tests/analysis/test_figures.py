"""The figures that run a detector: uncertainty and compare."""

import json

import numpy as np
import pytest
from mmdet.evaluation.functional import bbox_overlaps
from PIL import Image

from mmssod.analysis.compare import LONG_SIDE
from mmssod.analysis.detector import AnalysisDetector
from mmssod.analysis.uncertainty import (
    compute_true_ious,
    measure_uncertainty,
    summarize_uncertainty,
)
from mmssod.apis.train import train_detector
from mmssod.cli import main
from mmssod.visualization.drawing import GRID_PADDING
from tests.tiny import make_tiny_config


@pytest.fixture(scope='module')
def runs(shapes, tmp_path_factory):
    directory = tmp_path_factory.mktemp('runs')
    # data.scale differs from the image size, so boxes must be mapped back.
    options = dict(train_cfg__max_iters=3, data__scale=(96, 96))
    train_detector(make_tiny_config('ocl_rupl', shapes, directory / 'sigma', **options))
    options.update(model__detector__roi_head__bbox_head__type='IoUBBoxHead')
    train_detector(make_tiny_config('supervised', shapes, directory / 'iou', **options))
    return directory


def test_compute_true_ious():
    annotations = np.array([[0, 0, 10, 10], [0, 0, 100, 100.0]])
    detections = np.array([[0, 0, 10, 8], [50, 50, 60, 60], [95, 0, 115, 10], [200, 0, 210, 10.0]])
    ious = compute_true_ious(detections, annotations, np.array([False, True]))
    np.testing.assert_allclose(ious, [0.8, np.nan, 0, 0])
    assert compute_true_ious(detections, annotations[:0], np.zeros(0, bool)).tolist() == [0] * 4


def test_rank_correlations_and_medians():
    ious = np.array([0.0, 0.55, 0.65, 0.95, 1.0])
    columns = dict(true_iou=ious, sigma=np.array([1, 50, 4, 3, 2.0]), score=np.ones(5))
    summary = summarize_uncertainty(columns)
    sigma, score = summary['measures'].values()
    # The ranks differ by 0, 3, 1, 1 and 3: 1 - 6 * 20 / (5 * 24).
    assert (sigma['spearman'], sigma['spearman_matched']) == pytest.approx((0, -1))
    assert sigma['median_by_iou'] == [1, None, None, None, None, 50, 4, None, None, 2.5]
    assert (summary['matched'], score['spearman']) == (4, None)


def test_uncertainty_matches_validation_detections(runs):
    detector = AnalysisDetector(str(runs / 'sigma'))
    columns, saved_detections = (
        measure_uncertainty(detector, min_score=0),
        np.load(runs / 'sigma' / 'detections.npz'),
    )
    ious = [
        bbox_overlaps(box[None], detector.val.boxes[detector.val.get_rows(image)]).max()
        for image, box in zip(saved_detections['images'], saved_detections['boxes'])
    ]
    assert max(ious) > 0
    np.testing.assert_allclose(columns['true_iou'], ious, atol=1e-3)
    np.testing.assert_allclose(columns['sigma'], saved_detections['sigmas'].mean(1), rtol=1e-4)
    np.testing.assert_array_equal(
        columns['jitter'], measure_uncertainty(detector, min_score=0)['jitter']
    )


@pytest.mark.parametrize(
    ('run', 'measures'),
    [
        ('sigma', ['sigma', 'jitter', 'score']),
        ('iou/iter_3.pth', ['jitter', 'predicted_iou', 'score']),
    ],
)
def test_uncertainty_plots_supported_measures(runs, tmp_path, capsys, run, measures):
    arguments = [str(runs / run), '--min-score', '0', '--count', '3', '-o', str(tmp_path / 'u.png')]
    assert main(['analyze', 'uncertainty', *arguments]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (list(result['measures']), result['boxes']) == (measures, 3 * 5)
    assert Image.open(tmp_path / 'u.png').format == 'PNG'


def test_compare_gives_each_model_a_column(runs, shapes, tmp_path):
    def render_columns(*arguments):
        output = tmp_path / 'c.png'
        assert main(['analyze', 'compare', *map(str, arguments), '--count=2', f'-o={output}']) == 0
        grid, step = np.array(Image.open(output)), LONG_SIDE + GRID_PADDING
        assert step < len(grid) < 3 * step
        return [
            grid[30:, left : left + step] for left in range(0, grid.shape[1] - GRID_PADDING, step)
        ]

    annotations, first, second, repeated = render_columns(
        runs / 'sigma', runs / 'iou', runs / 'sigma', '--min-score=0'
    )
    assert (first == repeated).all() and (first != second).any() and (first != annotations).any()
    first, second = render_columns(
        runs / 'sigma', runs / 'iou', '--images', shapes / 'val', '--min-score=1'
    )
    assert (first == second).all()


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (['uncertainty', '--min-score', '1'], 'lower --min-score'),
        (['uncertainty', '--count', '0'], '--count must be'),
        (['uncertainty', '--data-root', 'missing'], 'missing'),
        (['compare', '--count', '101'], '--count must be'),
    ],
)
def test_analyze_rejects_invalid_arguments(runs, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(['analyze', arguments[0], str(runs / 'sigma'), *arguments[1:]]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
