import json
import shlex
import shutil
from pathlib import Path

import pytest

from mmssod.analysis.runs import Run
from mmssod.apis.evaluate import evaluate_detector
from mmssod.cli import main
from mmssod.data.digest import compute_annotation_digest
from mmssod.data.load import load_data
from mmssod.data.shapes import generate_shapes_dataset
from mmssod.engine.run_directory import RunDirectory
from mmssod.evaluation import paired_interval
from mmssod.report.artifacts import RunArtifacts
from mmssod.report.comparison import get_incompatibility_reason
from tests.report.pages import (
    edit_checkpoint_config,
    edit_history,
    get_gallery_images,
    get_summary,
    get_text,
    replace_in_config_dump,
    run_report,
    set_detections,
)
from tests.tiny import make_tiny_config

pytestmark = pytest.mark.usefixtures('runs')
ALL, HALF, NONE = slice(None), slice(None, None, 2), slice(0)


def test_reports_score_and_gain_in_any_run_order(capsys):
    val_images, method = set_detections('semi', ALL)
    _, baseline = set_detections('baseline', HALF)
    gain = {
        key: 100 * value
        for key, value in paired_interval(val_images, method, baseline)['AP'].items()
    }
    summary = get_summary(run_report('baseline', 'semi'))
    assert 'The teacher scores AP 100.0 and AP50 100.0.' in summary
    assert 'at step 6, on 6 validation images (evaluator: COCO)' in summary
    assert 'The unlabeled images helped.' in summary
    assert '{gain:+.1f} AP (95% interval {low:+.1f} to {high:+.1f})'.format(**gain) in summary
    assert 'not the variance of training' in summary and 'not matched' not in summary
    assert 'The unlabeled images helped.' in capsys.readouterr().out
    first = Path('report.html').read_bytes()
    run_report('semi', 'baseline', './semi')
    assert Path('report.html').read_bytes() == first


@pytest.mark.parametrize(
    ('method_rows', 'baseline_rows', 'expected'),
    [(NONE, ALL, 'images did harm'), (slice(1, None), slice(-1), 'AP is within the noise')],
)
def test_loss_or_noise_is_not_reported_as_gain(method_rows, baseline_rows, expected):
    set_detections('semi', method_rows)
    set_detections('baseline', baseline_rows)
    summary = get_summary(run_report('semi', 'baseline'))
    assert expected in summary and 'helped' not in summary


def test_printed_command_trains_matched_baseline():
    Path('semi').rename("it's $mine")
    [command] = run_report("it's $mine").xpath('//pre')
    assert main(shlex.split(get_text(command))[1:]) == 0
    summary = get_summary(run_report("it's $mine", "it's $mine_baseline"))
    assert (
        "Against the supervised run 'it's $mine_baseline'" in summary
        and 'not matched' not in summary
    )


def test_lists_mismatches_and_prefers_matched_baseline():
    set_detections('semi', ALL)
    set_detections('baseline', NONE)
    shutil.copytree('baseline', 'a_mismatched')
    with edit_history('a_mismatched') as records:
        records[0]['labeled'] = 4
        records[-1]['step'] = 9
    replace_in_config_dump('a_mismatched', 'AdamW', 'SGD')
    metrics = RunDirectory('a_mismatched').metrics_file
    metrics.write_text(json.dumps({**json.loads(metrics.read_text()), 'step': 9}))
    summary = get_summary(run_report('semi', 'a_mismatched'))
    assert '4 labeled images, not 6; it trained for 9 steps, not 6; it differs in optim' in summary
    assert 'helped' not in summary
    assert "run 'baseline' the change" in get_summary(
        run_report('semi', 'a_mismatched', 'baseline')
    )


@pytest.mark.parametrize('is_data_missing', [False, True])
def test_runs_with_different_validation_images_are_not_compared(is_data_missing):
    with edit_checkpoint_config('baseline') as config:
        config['data']['val'] = dict(path='labeled.json', images='labeled')
    replace_in_config_dump('baseline', 'val.json', 'labeled.json')
    with edit_history('baseline') as records:
        del records[0]['val_digest']
    set_detections('baseline', HALF)
    page = run_report('semi', 'baseline', *['--data-root', '.'] * is_data_missing)
    assert "'baseline' was scored on other validation images." in get_summary(page)
    assert 'Against' not in get_summary(page) and len(page.find_class('per-class')) == 2


def test_moved_data_needs_data_root(shapes):
    for run in ('semi', 'baseline'):
        with edit_checkpoint_config(run) as config:
            config['data']['root'] = 'missing'
    page = run_report('semi', 'baseline')
    summary = get_summary(page)
    for expected_text in (
        'may be noise',
        'interval of the gain',
        'precision',
        'gallery',
        '--data-root',
    ):
        assert expected_text in summary
    assert page.find_class('curves') and page.find_class('pseudo-labels')
    assert not get_gallery_images(page)
    page = run_report('semi', 'baseline', '--data-root', shapes)
    assert '95% interval' in get_summary(page) and not page.find_class('omission')
    assert len(get_gallery_images(page)) == 10


def test_detects_edited_validation_labels(shapes):
    set_detections('semi', ALL)
    shutil.copytree(shapes, 'edited')
    content = json.loads(Path('edited/val.json').read_text())
    content['annotations'][0]['bbox'][0] += 5
    Path('edited/val.json').write_text(json.dumps(content))
    summary = get_summary(run_report('semi', 'baseline', '--data-root', 'edited'))
    assert 'is not what the run was scored on' in summary and '95% interval' not in summary


@pytest.mark.parametrize(('step', 'score'), [(1, 'no score yet'), (5, 'at step 3, on 6')])
def test_printed_command_resumes_unfinished_run(step, score):
    directory = RunDirectory('semi')
    directory.truncate_history(step)
    for later_step in (
        checkpoint_step
        for checkpoint_step in directory.list_checkpoint_steps()
        if checkpoint_step > step
    ):
        directory.get_checkpoint_path(later_step).unlink()
    page = run_report('semi', 'baseline')
    assert f'end at step {step} of 6' in get_summary(page) and score in get_summary(page)
    assert 'Against' not in get_summary(page)
    assert (
        bool(get_gallery_images(page))
        == ('Precision and recall, in' in get_text(page))
        == (step == 5)
    )
    assert main(shlex.split(get_text(page.xpath('//pre')[0]))[1:]) == 0
    assert directory.metrics_file.exists()


def test_reports_training_problems():
    set_detections('semi', ALL, displaced_rows=slice(3, None))
    with edit_history('semi') as records:
        next(record for record in records if record['kind'] == 'val')['AP'] = 0.9
        for record in records:
            for key in {'per_class/cls', 'per_class/reg'} & record.keys():
                record[key] = [1, 0, 2] if record['step'] == 6 else [1, 1, 1]
        next(record for record in reversed(records) if 'loss' in record)['kept/reg.jitter'] = 0
        for number in range(50):
            records.append(dict(kind='warning', step=4, message=f'Step {number} is skipped.'))
        records.append(dict(kind='warning', step=5, message='The model has collapsed.'))
    summary = get_summary(run_report('semi'))
    for expected_text in (
        'Warning at step 4: Step 2 is skipped. 47 more warnings of that kind.',
        'Warning at step 5: The model has collapsed.',
        'The validation set is too small: 6 images.',
        'AP fell from 90.0 at step 3',
        'which predict and export use, is that of step 3, with AP 90.0',
        'No pseudo-labels of square were kept',
        'no box passed its jitter filter: raise model.filters.reg.jitter.thr (now 100.0)',
        'Most pseudo-labels are probably wrong.',
    ):
        assert expected_text in summary


def test_normal_run_has_no_training_problems():
    set_detections('semi', ALL)
    with edit_history('semi') as records:
        records[:] = [
            record for record in records if (record['kind'], record['step']) != ('val', 3)
        ]
        for record in records:
            for key in {'per_class/cls', 'per_class/reg'} & record.keys():
                record[key] = [1, 1, 1]
    [problem] = run_report('semi').find_class('problem')
    assert 'validation set is too small' in get_text(problem)


def test_baseline_only_report_has_no_pseudo_label_section():
    page = run_report('baseline')
    assert 'Supervised baseline: 6 labeled images, 3 classes' in get_summary(page)
    assert not page.find_class('pseudo-labels') and not page.xpath('//pre')


@pytest.mark.parametrize('pattern', ['iter_*.pth', 'detections.npz'])
def test_corrupt_files_omit_only_dependent_sections(pattern):
    for file in Path('semi').glob(pattern):
        file.write_bytes(file.read_bytes()[:200])
    page = run_report('semi', 'baseline')
    assert 'Omitted: the interval of the gain' in get_summary(page) and 'damaged' in get_summary(
        page
    )
    assert bool(get_gallery_images(page)) == (pattern == 'detections.npz')


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (['missing'], 'missing has no history.jsonl'),
        (['semi/iter_6.pth'], 'pass the --work-dir'),
        (['semi', '-o', 'semi/metrics.json'], 'an HTML file'),
        (['semi', '--data-root', 'missing'], 'is not a directory'),
    ],
)
def test_rejects_invalid_arguments(arguments, message, capsys):
    assert main(['report', *arguments]) == 1
    assert message in capsys.readouterr().err and not Path('report.html').exists()


def copy_with_shifted_box(shapes):
    shutil.copytree(shapes, 'edited')
    content = json.loads(Path('edited/labeled.json').read_text())
    content['annotations'][0]['bbox'][0] += 1
    Path('edited/labeled.json').write_text(json.dumps(content))
    return str(Path('edited').resolve())


def remove_digests(run):
    """Make the history like that of version 0.1.0."""
    with edit_history(run) as records:
        del records[0]['labeled_digest'], records[0]['val_digest']


@pytest.mark.parametrize('old_runs', [(), ('baseline',), ('semi', 'baseline')])
def test_baseline_with_equal_counts_but_other_boxes_is_not_matched(shapes, old_runs):
    with edit_checkpoint_config('baseline') as config:
        config['data']['root'] = copy_with_shifted_box(shapes)
    with edit_history('baseline') as records:
        records[0]['labeled_digest'] = compute_annotation_digest(load_data(config['data']).labeled)
    for run in old_runs:
        remove_digests(run)
    set_detections('semi', ALL)
    set_detections('baseline', NONE)
    summary = get_summary(run_report('semi', 'baseline'))
    assert 'not matched: it has other labels' in summary and 'helped' not in summary


def test_match_is_unverified_without_recorded_digests():
    set_detections('semi', ALL)
    set_detections('baseline', NONE)
    remove_digests('baseline')
    summary = get_summary(run_report('semi', 'baseline'))
    assert 'beats its baseline' in summary and 'cannot be verified as matched' in summary


def test_labels_changed_at_resume_are_not_matched():
    with edit_history('semi') as records:
        records.insert(0, {**records[0], 'labeled_digest': 'earlier'})
    assert 'changed when it was resumed' in get_summary(run_report('semi', 'baseline'))


@pytest.mark.parametrize('is_finished', [True, False])
def test_metrics_overwritten_by_test_on_other_images_are_ignored(is_finished):
    set_detections('semi', ALL)
    generate_shapes_dataset(Path('other'), labeled=1, unlabeled=1, val=9, seed=1)
    evaluate_detector(make_tiny_config('soft_teacher', 'other', 'tested'), 'baseline/iter_3.pth')
    if not is_finished:
        RunDirectory('semi').truncate_history(5)
        Path('semi/iter_6.pth').unlink()
    for name in ('metrics.json', 'detections.npz'):  # as `test --work-dir semi` did in 0.1.0
        shutil.copy(Path('tested', name), 'semi')
    summary = get_summary(run_report('semi', 'baseline'))
    assert ('scores AP 100.0' in summary) == is_finished
    assert ('mmssod test has overwritten' in summary) == is_finished
    assert ('has not finished' in summary) != is_finished


@pytest.mark.parametrize(
    ('first', 'second', 'is_comparable'),
    [
        (dict(val=[dict(path='a')], labeled='x'), dict(val=[dict(path='a')], labeled='y'), True),
        (dict(val=[dict(path='a')]), dict(val=[dict(path='b')]), False),
        (dict(labeled=[dict(path='a')]), dict(labeled=[dict(path='b')]), False),
        (dict(split_version=1), {}, True),
        (dict(split_version=2), {}, False),
        ({}, {}, False),
        (dict(val=dict(path='a')), dict(val=dict(path='a')), True),
    ],
)
def test_configs_determine_comparability_with_old_run_without_data(first, second, is_comparable):
    remove_digests('baseline')  # As in version 0.1.0, whose hold-out is split_version 1.
    artifacts = []
    for name, data in (('semi', first), ('baseline', second)):
        Path(name, 'config.dump.py').write_text(f'data = {data!r}')
        artifacts.append(RunArtifacts(Run(name), None))
    assert (get_incompatibility_reason(*artifacts) is None) == is_comparable
