import json
from pathlib import Path

import pytest

from mmssod.analysis.curves import draw_curves
from mmssod.cli import main


def test_folds_are_averaged_over_shared_steps(make_run, capsys):
    make_run('m/fold_1', [0.1, 0.2, 0.4], 1, evaluators=('VOC, 11point', 'COCO'))
    make_run('m/fold_2', [0.3, 0.2], 2, evaluators=('VOC, 11point', 'COCO'), finished=False)
    make_run('m/fold_3', [], 3, finished=False)
    make_run(r'_a$\b$', [0.05], extra='model = dict(burn_in=5)')
    assert main(['analyze', 'curves', 'm', r'_a$\b$', '--metric', 'AP50']) == 0
    out, err = capsys.readouterr()
    result = json.loads(out)
    folds, single = result['curves']
    assert (result['evaluator'], folds['name'], folds['steps']) == ('COCO', 'm', [100, 200])
    assert folds['mean'] == pytest.approx([60, 60])
    assert folds['std'] == pytest.approx([20 * 2**0.5, 0])
    assert (single['mean'], single['std']) == ([10], [None])
    assert 'fold_3 has not been validated' in err
    assert Path('curves.png').read_bytes().startswith(b'\x89PNG')

    figure = draw_curves(result)
    assert [list(line.get_ydata()) for line in figure.axes[0].lines] == [folds['mean'], [10]]
    names = [text.get_text() for text in figure.legends[0].get_texts()]
    assert names == ['m (teacher, mean of 2)', r'_a$\b$ (teacher)']


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (['coco', 'voc'], 'no evaluator in common'),
        (['coco', '--evaluator', 'VOC'], 'COCO'),
        (['new'], 'No run has been validated'),
        (['coco', '-o', 'coco/metrics.json'], 'must end in'),
    ],
)
def test_curves_rejects_invalid_arguments(make_run, capsys, arguments, message):
    make_run('coco', 0.1)
    make_run('voc', 0.1, 2, evaluators=('VOC, 11point',))
    make_run('new', [], finished=False)
    assert main(['analyze', 'curves', *arguments]) == 1
    assert message in capsys.readouterr().err
