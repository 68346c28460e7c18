"""The components of the accuracy benchmark, on synthetic data."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from mmengine.config import Config

from benchmarks import REPOSITORY_ROOT, accuracy
from benchmarks.gain import burn_in, clock, pseudo_quality, rows, stock, summary  # noqa: F401  (registers plugins)
from benchmarks.gain.jobs import Job
from benchmarks.gain.results import ResultTable, RowKey
from mmssod.apis.train import train_detector
from mmssod.config.baseline import convert_to_baseline
from mmssod.data.image_set import ImageSet, PackedPaths
from mmssod.data.load import load_data
from mmssod.datasets.views import Views
from mmssod.engine.run_directory import RunDirectory
from tests.tiny import make_tiny_batch, make_tiny_config, make_tiny_model

ABLATION_DIRECTORY = REPOSITORY_ROOT / 'benchmarks' / 'ablations'


def test_pseudo_quality_computes_precision_recall_and_box_error():
    boxes = np.array([[0, 0, 10, 20], [30, 30, 40, 40], [50, 50, 60, 60], [70, 70, 80, 80.0]])
    ground_truth = ImageSet(PackedPaths(['a']), np.array([[99, 99]]), np.zeros(1), np.array([0, 4]))
    flags = dict(crowd=np.zeros(4, bool), difficult=np.array([0, 0, 1, 0], bool))
    ground_truth = replace(ground_truth, boxes=boxes, labels=np.array([0, 1, 0, 0]), **flags)
    # A true positive, a duplicate, a wrong class, a difficult object, and a background box.
    pseudo_boxes = torch.tensor(
        [[1, 0, 10, 18], boxes[0].tolist(), *boxes[1:3].tolist(), [0, 50, 9, 59]]
    )
    counts = pseudo_quality.count_matches(
        pseudo_boxes, torch.zeros(5, dtype=torch.long), ground_truth, 0
    )
    expected = dict(boxes=4, precision=0.25, recall=0.3333, box_error=0.05)
    assert pseudo_quality.compute_quality_metrics(counts) == expected
    empty_counts = pseudo_quality.count_matches(
        pseudo_boxes[:0], torch.zeros(0, dtype=torch.long), ground_truth, 0
    )
    assert pseudo_quality.compute_quality_metrics(empty_counts) == dict(
        boxes=0, precision=None, recall=0, box_error=None
    )


def test_tuning_protocol_excludes_reported_validation_images(shapes, tmp_path):
    data = dict(root=str(shapes), labeled=dict(path='labeled.json', images='labeled'))
    data.update(hold_out=dict(share=0.3, seed=0), split=dict(type='Percent', percent=50))
    reported = load_data(data)
    tuning = load_data(rows.make_tuning_protocol(dict(data=data), tmp_path / 'pool.json')['data'])
    assert len(tuning.val) and len(tuning.unlabeled)
    tuning_paths = {*tuning.val.paths, *tuning.labeled.paths, *tuning.unlabeled.paths}
    assert tuning_paths == {*reported.labeled.paths, *reported.unlabeled.paths}


def test_mmdet_burn_in_and_quality_hook_preserve_weights(shapes, tmp_path):
    def train_model(name, **options):
        cfg = make_tiny_config(
            'soft_teacher',
            shapes,
            tmp_path / name,
            data__unlabeled=None,
            data__split=dict(type='Percent', percent=50),
            train_cfg__max_iters=3,
            default_hooks__checkpoint__interval=2,
            **options,
        )
        train_detector(cfg)
        return [torch.load(tmp_path / name / f'iter_{step}.pth')['state_dict'] for step in (2, 3)]

    reference, mmdet_states = (
        train_model('reference'),
        train_model('stock', model__type='StockSoftTeacher'),
    )
    tracked = train_model('tracked', custom_hooks=[dict(type='PseudoLabelQuality')])
    torch.testing.assert_close(
        [*tracked, mmdet_states[0]], [*reference, reference[0]], rtol=0, atol=0
    )
    assert 'unsup_cls' in (tmp_path / 'stock/history.jsonl').read_text()
    records = RunDirectory(tmp_path / 'tracked').read_history('pseudo_labels')
    assert [(record['set'], record['boxes']) for record in records] == [('cls', 5), ('reg', 5)]


def test_training_clock_enforces_time_limit_across_resumes(shapes, tmp_path, monkeypatch):
    ticks = iter(range(1000))
    clocks = dict.fromkeys(['perf_counter', 'process_time'], lambda: next(ticks))
    monkeypatch.setattr(clock, 'time', type('Time', (), clocks))
    for limit in (2, 5):  # A step takes one tick.
        hooks = [dict(type='TrainingClock', limit=limit)]
        cfg = make_tiny_config('supervised', shapes, tmp_path, custom_hooks=hooks, resume=True)
        assert train_detector(cfg)['step'] == limit
    assert [record['seconds'] for record in RunDirectory(tmp_path).read_history('clock')] == [2, 5]


@pytest.fixture
def run_accuracy(tmp_path, monkeypatch):
    """Run accuracy.py with mocked training; return its exit status and (row, time limit) pairs."""
    trained_rows = []

    def fake_train(job, limit):
        trained_rows.append((job.key.method, limit))
        job.work_dir.mkdir(parents=True)
        RunDirectory(job.work_dir).append_record('clock', 9, seconds=limit or 12.5)
        RunDirectory(job.work_dir).append_record('val', 9, AP=0.25)
        RunDirectory(job.work_dir).metrics_file.write_text('{"step": 9, "AP": 0.25, "AP50": 0.5}')

    def run_main(*arguments):
        trained_rows.clear()
        data_arguments = ['--data-root', tmp_path, '--work-dir', tmp_path, '--datasets', 'neu-det']
        return accuracy.main([*map(str, data_arguments), '--jobs', '1', *arguments]), list(
            trained_rows
        )

    (tmp_path / 'neu-det').mkdir()
    monkeypatch.setattr(Job, '_train', fake_train)
    monkeypatch.setattr(accuracy, 'PUBLISHED_CSV', tmp_path / 'accuracy.csv')
    return run_main


def test_main_skips_finished_rows_and_reruns_changed_rows(run_accuracy, tmp_path):
    arguments = ['--folds', '2', '--rows', 'stock', 'supervised']
    assert run_accuracy(*arguments) == (
        0,
        [('supervised', None), ('recommended', None), ('stock', 12.5)],
    )
    assert run_accuracy(*arguments) == (0, [])
    assert run_accuracy(*arguments, '--supervised-steps', '7') == (0, [('supervised', None)])
    lines = (tmp_path / 'accuracy.csv').read_text().splitlines()
    assert lines[0] == 'dataset,method,fold,steps,seconds,AP,AP50,commit'
    assert lines[-1].startswith('neu-det,supervised,2,9,12.5,0.25,0.5,')
    assert len(ResultTable(tmp_path / 'accuracy.csv').read_rows()) == len(lines) - 1 == 3


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ('--rows mixup', "Did you mean 'mixpl'"),
        ('--rows no_nesting', "config file's path"),
        ('--datasets voc07', 'no directory voc07-320'),
        ('--tune --folds 1', 'at least 101 with --tune'),
        ('--cfg-options model.burn_in=1', 'another --csv'),
        ('--csv unused.csv --cfg-options data.fold=2', "but got 'data.fold=2'"),
    ],
)
def test_main_rejects_invalid_arguments(run_accuracy, capsys, arguments, message):
    assert run_accuracy(*arguments.split()) == (1, [])
    assert message in capsys.readouterr().err


def test_format_table_pairs_each_fold_with_its_baseline():
    scores = {('supervised', 1): 0.10, ('supervised', 2): 0.20, ('new', 2): 0.23, ('new', 1): 0.11}
    results = {
        ('d', *key): dict(AP=ap, AP50=2 * ap, steps=1000, seconds=60) for key, ap in scores.items()
    }
    assert summary.format_table(results).splitlines()[2:] == [
        '| d | `supervised` | 2 | 15.0 ± 7.1 | 30.0 ± 14.1 |  |  | 1,000 | 60 |',
        '| d | `new` | 2 | 17.0 ± 8.5 | 34.0 ± 17.0 | +2.0 ± 1.4 | +1.0 | 1,000 | 60 |',
    ]


def test_gain_uses_reference_row_with_same_overrides(run_accuracy, tmp_path, capsys):
    results = ResultTable(tmp_path / 'accuracy.csv')
    scores = {'supervised': 0.1, 'recommended': 0.2, 'recommended a=1': 0.3}
    for method, ap in {**scores, 'no_nesting': 0.21, 'no_nesting a=1': 0.26}.items():
        results.write_row(
            RowKey('neu-det', method, 1), steps=9, seconds=1, AP=ap, AP50=ap, commit=''
        )
        for other_key in RowKey('neu-det', method, 2), RowKey('voc07', method, 1):
            results.write_row(other_key, steps=9, seconds=1, AP=0, AP50=0, commit='')
    ablation = str(ABLATION_DIRECTORY / 'no_nesting.py')
    assert run_accuracy('--rows', ablation, '--folds', '1', '--against', 'recommended') == (0, [])
    cells = [line.split(' | ') for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(row[1], row[5]) for row in cells] == [
        ('`recommended`', ''),
        ('`recommended a=1`', ''),
        ('`no_nesting`', '+1.0'),
        ('`no_nesting a=1`', '-4.0'),
    ]


def test_plot_is_overwritten_only_if_all_runs_exist(run_accuracy, tmp_path, capsys):
    (plot := tmp_path / 'plot.png').write_bytes(b'previous')
    values = dict(steps=9, seconds=1, AP=0.1, AP50=0.2, commit='')
    ResultTable(tmp_path / 'accuracy.csv').write_row(RowKey('neu-det', 'supervised', 1), **values)
    arguments = ['--rows', 'supervised', '--folds', '1', '--plot', str(plot)]
    assert run_accuracy(*arguments) == (1, [])
    assert plot.read_bytes() == b'previous' and 'new --csv' in capsys.readouterr().err
    assert run_accuracy(*arguments, '--csv', str(tmp_path / 'new.csv')) == (
        0,
        [('supervised', None)],
    )
    assert plot.read_bytes().startswith(b'\x89PNG')


def test_read_ap_curve_pairs_validations_with_training_times(tmp_path):
    run = RunDirectory(tmp_path)
    for step in (1, 2, 3, 4):
        run.append_record('clock', step, seconds=10 * step)
    run.append_record('val', 2, AP=0.25)
    run.append_record('val', 4, AP=0.5)
    assert summary.read_ap_curve(run) == [(20, 25), (40, 50)]


def test_only_equivalent_rows_share_burn_in_digest(tmp_path):
    (tmp_path / 'neu-det').mkdir()

    def get_digest(name, fold=1):
        cfg = rows.make_row_config(name, rows.load_protocol('neu-det', tmp_path), fold, {})
        burn_in_cfg = burn_in.extract_burn_in_config(cfg)
        return burn_in_cfg and rows.compute_config_digest(burn_in_cfg)

    assert (
        get_digest('supervised')
        == get_digest('stock')
        == get_digest('recommended')
        == get_digest('soft_teacher')
    )
    assert get_digest('recommended') not in (
        get_digest('all_labels'),
        get_digest('unbiased_teacher'),
        get_digest('stock', 2),
    )
    assert get_digest('ma_gcp') is None
    ablations = ABLATION_DIRECTORY.glob('*.py')
    unshared_names = [
        path.stem for path in ablations if get_digest(str(path)) != get_digest('recommended')
    ]
    assert unshared_names == ['short_burn_in']


def test_config_digest_ignores_data_root_and_split_version():
    def get_digest(**data):
        return rows.compute_config_digest(Config(dict(data=data)))

    assert get_digest(root='a', fold=1) == get_digest(root='b', fold=1, split_version=1)
    assert get_digest(root='a', fold=1) != get_digest(root='a', fold=2)


def test_shared_burn_in_preserves_final_weights(shapes, tmp_path):
    hooks = [dict(type='TrainingClock'), dict(type='SharedBurnIn', file=str(tmp_path / 'b.pth'))]

    def train_model(name, **options):
        cfg = make_tiny_config('recommended', shapes, tmp_path / name, **options)
        if name == 'baseline':
            convert_to_baseline(cfg)
        cfg.default_hooks.logger.interval = cfg.train_cfg.val_interval = 1
        cfg.train_cfg.max_iters = 4
        train_detector(cfg)
        return torch.load(tmp_path / name / 'iter_4.pth')['state_dict']

    train_model('baseline', custom_hooks=hooks)
    torch.testing.assert_close(
        train_model('shared', custom_hooks=hooks), train_model('unshared'), rtol=0, atol=0
    )
    run = RunDirectory(tmp_path / 'shared')
    assert [record['step'] for record in run.read_history('train')] == [3, 4]
    seconds = [point[0] for point in summary.read_ap_curve(run)]
    assert len(seconds) == 4 and seconds == sorted(set(seconds))


def test_mmdet_soft_teacher_extracts_features_in_bfloat16(shapes):
    cfg = make_tiny_config('soft_teacher', shapes, model__type='StockSoftTeacher')
    model, dtypes = make_tiny_model(cfg), []
    for detector in (model.student, model.teacher):
        detector.neck.register_forward_hook(
            lambda _, inputs, levels: dtypes.append(levels[0].dtype)
        )
    with torch.autocast('cpu', torch.bfloat16):
        losses = model.loss(make_tiny_batch(cfg, model)).losses
    assert set(dtypes) == {torch.bfloat16} and all(loss.isfinite() for loss in losses.values())


@pytest.mark.parametrize('name', rows.METHODS)
def test_methods_use_recipe_schedule_and_labeled_view(tmp_path, name):
    (tmp_path / 'neu-det').mkdir()
    protocol = rows.load_protocol('neu-det', tmp_path)
    cfg, baseline = (rows.make_row_config(row, protocol, 1, {}) for row in (name, 'supervised'))
    for key in ('optim_wrapper', 'param_scheduler', 'train_cfg', 'default_hooks'):
        assert cfg[key] == baseline[key]
    assert (cfg.views.labeled, cfg.model.burn_in) == (
        baseline.views.labeled,
        baseline.model.burn_in,
    )
    assert Views(cfg.views, ['labeled', 'weak', 'strong']).names


def test_row_suffixes_select_start_steps_and_teacher(tmp_path):
    (tmp_path / 'neu-det').mkdir()
    arguments = ['--data-root', str(tmp_path), '--datasets', 'neu-det', '--folds', '1']
    teacher_row = 'supervised+convnext_atto.d2_in1k@400'
    args = accuracy.parse_args([*arguments, '--rows', f'recommended@800:{teacher_row}'])
    teacher, student = accuracy.create_jobs(args)
    assert student.teacher is teacher and teacher.key.method == teacher_row
    assert teacher.cfg.model.detector.backbone.model_name == 'convnext_atto.d2_in1k'
    assert (teacher.cfg.train_cfg.max_iters, list(teacher.cfg.model.terms)) == (400, ['labeled'])
    assert (student.cfg.train_cfg.max_iters, student.cfg.model.burn_in) == (800, 0)
    assert student.cfg.model.detector.backbone.depth == 18
