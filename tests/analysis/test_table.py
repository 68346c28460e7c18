import csv
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mmengine import Config

from mmssod.cli import main
from mmssod.config.diff import flatten_config, parse_config


def run_table(capsys, *arguments):
    assert main(['table', *arguments]) == 0
    out, err = capsys.readouterr()
    lines = out.splitlines()[2:]
    return [[cell.strip() for cell in re.split(r'(?<!\\)\|', line)[1:-1]] for line in lines], err


def read_csv_rows(name):
    return list(csv.reader(Path(name).read_text(encoding='utf-8-sig').splitlines()))


def test_mean_and_sample_deviation_over_folds(make_run, capsys):
    for fold, ap in ((1, 0.1), (2, 0.2), (10, 0.3)):
        make_run(f'all/my_method/fold_{fold}', ap, fold)
    make_run('all/my_method/fold_4', 0.9, 4, finished=False)
    make_run('all/other', 0.25, extra='model = dict(burn_in=5)')
    rows, err = run_table(capsys, 'all', './all/my_method/fold_1', '--csv', 'out/table.csv')
    labels = ['all/my_method', 'teacher', 'COCO', '3', '1 2 10']
    assert rows == [
        [*labels, '20.00 ± 10.00', '40.00 ± 20.00', '10.00 ± 5.00'],
        ['all/other', 'teacher', 'COCO', '1', '1', '25.00', '50.00', '12.50'],
    ]
    assert 'fold_4 has not finished' in err
    headings, first, second = read_csv_rows('out/table.csv')
    assert headings[5:7] == ['AP mean', 'AP std']
    assert (first[:7], second[5:7]) == ([*labels, '20.0', '10.0'], ['25.0', ''])


def test_each_model_and_evaluator_has_its_own_row(make_run, capsys):
    for fold in (1, 2):
        make_run(f'm/fold_{fold}', 0.2, fold, evaluators=('VOC, 11point', 'COCO'))
    assert [(row[1], row[2], row[5]) for row in run_table(capsys, 'm', '--models', 'both')[0]] == [
        ('teacher', 'VOC, 11point', '20.00 ± 0.00'),
        ('teacher', 'COCO', '30.00 ± 0.00'),
        ('student', 'VOC, 11point', '10.00 ± 0.00'),
        ('student', 'COCO', '20.00 ± 0.00'),
    ]


@pytest.mark.parametrize(
    ('change', 'expected_key'),
    [
        (dict(extra='model = dict(terms=dict(a=dict(weight=0.4)))'), 'model.terms.a.weight'),
        (dict(extra='param_scheduler = [dict(end=5)]'), 'param_scheduler.0.end'),
        (dict(extra="data = dict(root='noisy')"), 'data.root'),
        (dict(batch=64), 'images per step'),
    ],
)
def test_different_experiments_are_never_averaged(make_run, capsys, change, expected_key):
    make_run('m/fold_1', 0.1, 1)
    make_run('m/fold_2', 0.3, 2, **change)
    rows, err = run_table(capsys, 'm')
    assert [(row[0], row[5]) for row in rows] == [('m/fold_1', '10.00'), ('m/fold_2', '30.00')]
    assert f'differ in {expected_key}' in err
    assert (
        run_table(capsys, 'm', '--ignore', expected_key.partition('.')[0])[0][0][5]
        == '20.00 ± 14.14'
    )


def test_seed_and_result_neutral_keys_share_a_row(make_run, capsys):
    make_run('a', 0.1)
    make_run('b', 0.3, extra='randomness = dict(seed=1)\ntrain_dataloader = dict(num_workers=9)')
    assert [row[3] for row in run_table(capsys, 'a', 'b')[0]] == ['2']


def test_metrics_overwritten_by_test_are_ignored(make_run, capsys):
    other = make_run('other', 0.9)
    shutil.copy(other / 'metrics.json', make_run('run', 0.1))
    assert run_table(capsys, 'run')[0][0][5] == '10.00'


def test_names_are_escaped(make_run, capsys):
    name = '=1+1|<b>*_é'
    make_run(name, 0.1)
    assert run_table(capsys, name, '--csv', 'out.csv')[0][0][0] == r'=1+1\|\<b\>\*\_é'
    assert read_csv_rows('out.csv')[1][0] == f"'{name}"


def test_config_dump_is_never_executed(make_run, capsys):
    make_run('run', 0.1, extra="model = open('executed', 'w')")
    assert len(run_table(capsys, 'run')[0]) == 1
    assert not Path('executed').exists()


def test_parse_config_reads_mmengine_dump():
    content = dict(a=dict(b=(1, 2), c=None, d={'x.y': 'it\'s "so"'}), e=[dict(f=-0.5), dict(g=[])])
    expected = {'a.b': [1, 2], 'a.d.x.y': 'it\'s "so"', 'e.0.f': -0.5, 'e.1.g': []}
    assert flatten_config(parse_config(Config(content).pretty_text)) == expected


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (['missing'], 'contains no training run'),
        (['running'], 'No run in running has finished'),
        (['run', 'copy'], 'would count twice'),
        (['edited'], 'line 4 is not an assignment'),
        (['cut'], 'metrics.json cannot be parsed'),
        (['run', '--csv', 'run/metrics.json'], '.csv file'),
    ],
)
def test_table_rejects_invalid_runs(make_run, capsys, arguments, message):
    make_run('run', 0.1)
    make_run('copy', 0.1)
    make_run('running', 0.1, finished=False)
    make_run('edited', 0.1, extra='import os')
    (make_run('cut', 0.1) / 'metrics.json').write_text('{"AP": 0.')
    assert main(['table', *arguments]) == 1
    assert message in capsys.readouterr().err


def test_needs_neither_torch_nor_mmengine(make_run):
    script = (
        'import sys; from mmssod.cli import main; status = main(["table", sys.argv[1]]); '
        'sys.exit(status or "torch" in sys.modules or "mmengine" in sys.modules)'
    )
    command = [sys.executable, '-c', script, make_run('run', 0.1)]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == 0
