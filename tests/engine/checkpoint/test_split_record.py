import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from mmssod.analysis.detector import AnalysisDetector
from mmssod.analysis.runs import Run
from mmssod.apis import evaluate, train
from mmssod.apis.evaluate import build_validator, evaluate_detector
from mmssod.apis.train import build_runner, train_detector
from mmssod.config.load import load_config
from mmssod.data import load
from mmssod.data.load import load_data
from mmssod.data.shapes import generate_shapes_dataset
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.run_directory import RunDirectory
from mmssod.errors import UserError
from mmssod.report.artifacts import load_artifacts
from tests.synthetic_images import save_image, write_annotations, write_distinct_images
from tests.tiny import make_tiny_batch, make_tiny_model


@pytest.fixture
def messages(monkeypatch):
    logged = []
    for module in (train, evaluate):
        monkeypatch.setattr(module, 'print_log', lambda message, *_: logged.append(message))
    return logged


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir() if file.is_file()}


def swap_parts(cfg):
    cfg.data.labeled, cfg.data.val = cfg.data.val, cfg.data.labeled
    return cfg


def test_scoring_into_a_run_leaves_its_files_unchanged(make_config, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / 'run')
    (run / 'metrics.json').unlink()  # As after an interruption.
    before = read_files(run)
    metrics = evaluate_detector(make_config(), run)
    assert read_files(run) == before
    assert json.loads((run / 'test' / 'metrics.json').read_text())['AP'] == metrics['AP']
    assert not {'trained_on_images', 'training_images_unknown'} & metrics.keys()


@pytest.mark.parametrize('resume', [False, True])
def test_training_rejects_a_run_without_checkpoints(make_config, finished_run, tmp_path, resume):
    run = shutil.copytree(finished_run, tmp_path / 'run', ignore=shutil.ignore_patterns('*.pth'))
    before = read_files(run)
    with pytest.raises(UserError, match='scores of an earlier run'):
        train_detector(make_config(resume=resume))
    assert read_files(run) == before


def test_run_lists_its_split(finished_run):
    split = json.loads((finished_run / 'split.json').read_text())
    assert split['val'] == [f'val/{index:04}.jpg' for index in range(6)]
    assert len(split['labeled']) == 6


def test_scoring_training_images_is_reported_after_a_move(
    make_config, finished_run, shapes_copy, messages
):
    metrics = evaluate_detector(swap_parts(make_config(root=shapes_copy)), finished_run)
    assert metrics['trained_on_images'] == 6
    assert 'was trained on 6 of the 6 validation images' in ' '.join(messages)


@pytest.mark.parametrize('key', ['load_from', 'resume'])
def test_training_reports_and_inherits_leakage(make_config, finished_run, key):
    cfg = swap_parts(make_config(train_cfg__max_iters=7, **{key: str(finished_run / 'iter_6.pth')}))
    assert train_detector(cfg)['trained_on_images'] == 6
    warnings = RunDirectory(cfg.work_dir).read_history('warning')
    assert any('was trained on 6 of the 6' in warning['message'] for warning in warnings)
    # Between them, the two runs have trained on both parts.
    for scored in make_config(name='scores'), swap_parts(make_config(name='scores')):
        assert evaluate_detector(scored, cfg.work_dir)['trained_on_images'] == 6


@pytest.mark.parametrize('max_eager_images', [0, 100])
def test_unlabeled_training_images_are_reported_as_leakage(
    make_config, monkeypatch, messages, max_eager_images
):
    monkeypatch.setattr(load, 'MAX_EAGER_IMAGES', max_eager_images)
    cfg = make_config('recommended', train_cfg__max_iters=3)
    cfg.data.unlabeled, val = dict(photos=dict(path='val')), cfg.data.val
    cfg.data.val = None
    train_detector(cfg)
    cfg.data.val = val
    assert evaluate_detector(cfg, cfg.work_dir)['trained_on_images'] == 6
    assert '6 as unlabeled' in ' '.join(messages)


def test_loader_replaces_deferred_duplicates(make_config, monkeypatch):
    monkeypatch.setattr(load, 'MAX_EAGER_IMAGES', 0)
    cfg = make_config('recommended')
    cfg.data.unlabeled = dict(val=dict(path='val'), photos=dict(path='unlabeled'))
    batch = make_tiny_batch(cfg, make_tiny_model(cfg), unlabeled=range(4))
    assert [Path(path).parent.name for path in batch['unlabeled']] == ['unlabeled'] * 4
    assert batch['skipped'] == []


def test_checkpoint_selection_is_reported(make_config, messages):
    cfg = make_config(train_cfg__max_iters=2, train_cfg__val_interval=1)
    train_detector(cfg)
    assert evaluate_detector(cfg, cfg.work_dir)['selected_on_images'] == 6
    assert 'selected as the best checkpoint' in ' '.join(messages)
    assert 'selected_on_images' not in evaluate_detector(cfg, Path(cfg.work_dir, 'iter_2.pth'))
    assert 'selected_on_images' not in evaluate_detector(swap_parts(cfg), cfg.work_dir)


def test_checkpoint_without_a_record_keeps_its_split(make_config, tmp_path):
    generate_shapes_dataset(root := tmp_path / 'data', labeled=20, unlabeled=1, val=1)

    def make_hold_out_config(**options):
        return make_config(root=root, data__val=None, train_cfg__max_iters=1, **options)

    cfg = make_hold_out_config(data__split_version=1)
    train_detector(cfg)
    content = torch.load(file := Path(cfg.work_dir, 'iter_1.pth'))
    del content['split'], content['meta']['config']['data']['split_version']
    torch.save(content, file)
    expected = list(load_data(cfg.data).val.paths)
    assert expected != list(load_data(make_hold_out_config().data).val.paths)
    assert list(build_validator(make_hold_out_config(), file)[0].images.paths) == expected
    runner = build_runner(make_hold_out_config(resume=True))
    assert (list(runner.data.val.paths), runner.split.warnings) == (expected, [])
    assert (
        evaluate_detector(make_hold_out_config(data__hold_out=dict(seed=1)), file)[
            'trained_on_images'
        ]
        > 0
    )
    shutil.rmtree(root)
    generate_shapes_dataset(root, labeled=30, unlabeled=1, val=1)
    assert evaluate_detector(make_hold_out_config(), file)['training_images_unknown']


def test_groups_keep_split_recorded_in_checkpoint(make_config, tmp_path):
    paths = write_distinct_images(tmp_path / 'photos', 30)

    def make_hold_out_config(**options):
        cfg = make_config(root=tmp_path, data__val=None, train_cfg__max_iters=1, **options)
        cfg.data.labeled = write_annotations(tmp_path / 'labels.json', paths)
        cfg.data.classes = None
        return cfg

    def get_names(images):
        return {Path(path).name for path in images.paths}

    train_detector(cfg := make_hold_out_config())
    expected = get_names(load_data(cfg.data, ['val']).val)
    paths += [
        save_image(Image.open(path).resize((192, 144)), tmp_path / 'large' / path.name)
        for path in paths
    ]
    assert get_names(load_data(make_hold_out_config().data, ['val']).val) - expected
    assert get_names(build_validator(make_hold_out_config(), cfg.work_dir)[0].images) == expected
    for options in dict(resume=True), dict(name='tuned', load_from=cfg.work_dir):
        runner = build_runner(make_hold_out_config(**options))
        assert (get_names(runner.data.val), runner.split.warnings) == (expected, [])
    runner.fit()
    assert get_names(AnalysisDetector(runner.work_dir).val) == expected
    (artifacts,) = load_artifacts([Run(runner.work_dir)], None)
    assert get_names(artifacts.val_images) == expected


def test_data_root_is_relocated_only_with_project(make_config, shapes, tmp_path):
    def assert_root(run, expected):
        config = Checkpoint.read(run / 'iter_1.pth').meta['config']
        assert config['data']['root'] == Run(run).config['data']['root'] == str(expected)
        assert load_config(run / 'config.dump.py').data.root == str(expected)

    root = shutil.copytree(shapes, tmp_path / 'project')
    train_detector(make_config(name='project/run', root=root, train_cfg__max_iters=1))
    copy = shutil.copytree(root, tmp_path / 'copy')
    assert_root(copy / 'run', copy)
    generate_shapes_dataset(other := tmp_path / 'other', labeled=1, unlabeled=1, val=1)
    (other / 'labeled' / '0000.jpg').write_bytes(b'another image')
    assert_root((copy / 'run').rename(other / 'run'), root)
    moved = root.rename(tmp_path / 'moved')
    assert_root(moved / 'run', moved)
    assert len(AnalysisDetector(str(moved / 'run')).val) == 6
