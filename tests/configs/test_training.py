"""End-to-end training of the shrunk paper configs on synthetic datasets."""

import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from mmssod.apis.train import train_detector
from mmssod.config.load import load_config
from mmssod.config.overrides import parse_options
from mmssod.data.load import load_data
from mmssod.engine.checkpoint.loading import build_model
from mmssod.engine.run_directory import RunDirectory
from tests import synthetic_datasets
from tests.configs.papers import (
    CONFIG_ROOT,
    PAPER_CONFIGS,
    TINY_OVERRIDES,
    extract_code_blocks,
    load_paper_config,
    shrink_config,
)
from tests.tiny import make_tiny_batch, make_tiny_model
from tests.tiny_refiners import save_tiny_networks

# Expected (labeled, unlabeled) image counts of each config on its synthetic dataset.
EXPECTED_IMAGE_COUNTS = {
    'soft-teacher_coco-additional': (42, 10),
    'soft-teacher-caffe_coco-10p': (4, 38),
    'ma-gcp_coco-5p': (2, 40),
    'ma-gcp-contrastive_voc': (75, 10),
    'ma-gcp-siamese_voc': (75, 10),
    'ma-gcp-l2_voc': (75, 10),
    'unbiased-teacher_coco-35k': (14, 28),
    'ocl-rupl_voc-coco20': (75, 27),
    'ocl_coco-1p-45k': (1, 41),
    'rupl_coco-1p-45k': (1, 41),
    'ocl-self-supervised_coco-1p-45k': (1, 41),
    'ocl-rupl-weak-view_coco-1p-45k': (1, 41),
    'rupl-jitter_coco-1p-45k': (1, 41),
    'rupl-iou_coco-1p-45k': (1, 41),
    'stac_coco-10p': (4, 38),
    'supervised_coco-35k': (14, 0),
    'supervised_voc-all-labels': (85, 0),
    'combined_coco-10p': (4, 38),
}


@pytest.fixture(scope='module')
def data_root(tmp_path_factory):
    root = tmp_path_factory.mktemp('data')
    voc = synthetic_datasets.make_protocol('voc0712-coco20', root)
    (merge_script,) = extract_code_blocks(CONFIG_ROOT / 'supervised' / 'README.md', 'bash')
    subprocess.run(['bash', '-ec', merge_script], cwd=voc, check=True)
    return root


@pytest.fixture(scope='module')
def train_paper_config(data_root, tmp_path_factory):
    runs = {}

    def train_cached(name, data=data_root):
        if (name, data) not in runs:
            cfg, work_dir = load_paper_config(name), tmp_path_factory.mktemp('run')
            train_detector(shrink_config(cfg, data / Path(cfg.data.root).name, work_dir))
            runs[name, data] = RunDirectory(work_dir)
        return runs[name, data]

    return train_cached


def load_weights(run):
    return torch.load(run.get_checkpoint_path(3))['state_dict']


def are_state_dicts_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def test_trained_configs_cover_every_model_and_protocol():
    def collect_variants(names):
        configs = [load_paper_config(name) for name in names]
        for cfg in configs:
            cfg.model.burn_in = 0
            (cfg.model.terms.pseudo or {}).pop('weight', None)
        return {
            json.dumps(cfg[section], sort_keys=True)
            for cfg in configs
            for section in ('model', 'data')
        }

    assert collect_variants(EXPECTED_IMAGE_COUNTS) == collect_variants(PAPER_CONFIGS)


@pytest.mark.parametrize('name', EXPECTED_IMAGE_COUNTS)
def test_config_trains_past_burn_in_and_evaluates(train_paper_config, name):
    run, cfg = train_paper_config(name), load_paper_config(name)
    (start,), steps = run.read_history('start'), run.read_history('train')
    assert (start['labeled'], start['unlabeled']) == EXPECTED_IMAGE_COUNTS[name]
    assert [step['step'] for step in steps] == [1, 2, 3] and not run.read_history('warning')

    terms = {key for key, term in cfg.model.terms.items() if term}
    for step, expected in zip(steps, ({'labeled'}, terms, terms)):
        losses = {key[5:]: value for key, value in step.items() if key.startswith('loss/')}
        assert all(map(math.isfinite, losses.values()))
        assert {key.partition('.')[0] for key, loss in losses.items() if loss} == expected

    metrics = json.loads(run.metrics_file.read_text())
    is_voc = '_voc' in name
    assert (metrics['step'], metrics['images']) == (3, 20 if is_voc else 8)
    assert metrics['evaluator'] == ('VOC, 11point' if is_voc else 'COCO')
    assert 0 <= metrics['AP'] <= metrics['AP50'] <= 1


def test_recommended_config_trains_past_burn_in(data_root, tmp_path):
    cfg = load_config(
        CONFIG_ROOT / 'recommended/recommended_faster-rcnn_r50_coco-10p.py', TINY_OVERRIDES
    )
    cfg.data.root, cfg.work_dir = str(data_root / 'coco'), str(tmp_path)
    cfg.model.filters.cls.presence.floor = 0.001
    assert train_detector(cfg)['step'] == 3
    last = RunDirectory(tmp_path).read_history('train')[-1]
    assert last['loss/pseudo.cls'] > 0 and 0 < last['kept/cls.nesting'] < last['kept/candidates']


@pytest.mark.parametrize(
    'name', ['small/refined.py', 'refined/refined_faster-rcnn_r50_coco-10p.py']
)
def test_refined_config_only_adds_refiners_to_recommended(name):
    actual, expected = (
        load_config(CONFIG_ROOT / path).to_dict()
        for path in (name, name.replace('refined', 'recommended'))
    )
    assert list(actual['model'].pop('refiners')) == ['patches', 'sam']
    assert actual == expected


def test_refined_config_trains_past_burn_in(data_root, tmp_path):
    cfg = load_config(CONFIG_ROOT / 'refined/refined_faster-rcnn_r50_coco-10p.py', TINY_OVERRIDES)
    cfg.data.root, cfg.work_dir = str(data_root / 'coco'), str(tmp_path / 'run')
    cfg.refinement = dict(cache_size_gb=0)
    for name, refiner in save_tiny_networks(tmp_path).items():
        cfg.model.refiners[name].checkpoint = refiner['checkpoint']
    assert train_detector(cfg)['step'] == 3
    assert RunDirectory(cfg.work_dir).read_history('refiner')


def test_stac_freezes_teacher_after_burn_in(data_root, tmp_path):
    cfg = shrink_config(load_paper_config('stac_coco-10p'), data_root / 'coco', tmp_path)
    cfg.train_cfg.val_interval, cfg.default_hooks.checkpoint.max_keep_ckpts = 1, -1
    train_detector(cfg)
    first, last = (torch.load(tmp_path / f'iter_{step}.pth')['state_dict'] for step in (1, 3))

    def get_role_state(role, state):
        return {key[8:]: value for key, value in state.items() if key.startswith(role)}

    assert are_state_dicts_equal(
        get_role_state('teacher.', last), get_role_state('student.', first)
    )
    assert not are_state_dicts_equal(
        get_role_state('student.', last), get_role_state('student.', first)
    )


def corrupt_annotations(root, paths, relabel):
    """Overwrite the boxes of the images in `paths`, and their classes if `relabel`."""
    stems = {Path(path).stem for path in paths}
    file = root / 'coco' / 'annotations' / 'instances_train2017.json'
    coco = json.loads(file.read_text())
    boxes = [box for box in coco['annotations'] if f'{box["image_id"]:012}' in stems]
    for box in boxes:
        box.update(bbox=[1, 2, 30, 40], area=1200, category_id=1 if relabel else box['category_id'])
    file.write_text(json.dumps(coco))
    for stem in (stem for stem in stems if stem.startswith('2008_')):
        xml_path = root / 'VOCdevkit' / 'VOC2012' / 'Annotations' / f'{stem}.xml'
        xml_path.write_text(re.sub(r'<name>\w+', '<name>sofa', xml_path.read_text()))
    assert boxes


@pytest.mark.parametrize(
    ('name', 'part'),
    [
        ('combined_coco-10p', 'unlabeled'),
        ('unbiased-teacher_coco-35k', 'unlabeled'),
        ('ocl-rupl_voc-coco20', 'unlabeled'),
        ('combined_coco-10p', 'labeled'),  # Control: the corruption takes effect.
    ],
)
def test_only_labeled_annotations_affect_training(
    train_paper_config, data_root, tmp_path, name, part
):
    shutil.copytree(data_root, tmp_path, symlinks=True, dirs_exist_ok=True)
    cfg = load_paper_config(name)
    cfg.data.root = str(tmp_path / Path(cfg.data.root).name)
    # COCO20cls is defined by its images' classes, so those must be preserved.
    corrupt_annotations(
        tmp_path, getattr(load_data(cfg.data), part).paths, relabel='coco20' not in name
    )
    is_same = are_state_dicts_equal(
        load_weights(train_paper_config(name)), load_weights(train_paper_config(name, tmp_path))
    )
    assert is_same == (part == 'unlabeled')


def iter_documented_options(directory):
    for line in (CONFIG_ROOT / directory / 'README.md').read_text(encoding='utf-8').splitlines():
        if option := re.search(r'\| `(model\.terms\.\S+=\S+)` \|', line):
            variant = '-contrastive' if '`contrastive`' in line else ''
            yield f'{directory.replace("_", "-")}{variant}_voc', option[1]


@pytest.mark.parametrize(
    ('name', 'option'), [*iter_documented_options('ma_gcp'), *iter_documented_options('ocl_rupl')]
)
def test_documented_option_changes_gradients(data_root, name, option):
    def compute_gradients(cfg):
        model = make_tiny_model(cfg)
        sum(model.loss(make_tiny_batch(cfg, model)).losses.values()).backward()
        return model.student.roi_head.bbox_head.shared_fcs[0].weight.grad

    cfg = shrink_config(load_paper_config(name), data_root / 'VOCdevkit')
    cfg.model.burn_in = 0
    default = compute_gradients(cfg)
    cfg.merge_from_dict(parse_options([option]))
    changed = compute_gradients(cfg)
    assert changed.isfinite().all() and not torch.equal(changed, default)


def test_readme_caffe_config_loads_msra_weights(tmp_path, monkeypatch):
    (text,) = extract_code_blocks(CONFIG_ROOT / 'README.md', 'python')
    (tmp_path / 'caffe.py').write_text(text)
    cfg = load_config(tmp_path / 'caffe.py')
    mmdet_config = (
        'mmdet::soft_teacher/soft-teacher_faster-rcnn_r50-caffe_fpn_180k_semi-0.1-coco.py'
    )
    (tmp_path / 'reference.py').write_text(f"_base_ = '{mmdet_config}'")
    reference = type(cfg).fromfile(tmp_path / 'reference.py').model.detector
    assert cfg.model.detector.backbone == reference.backbone
    assert cfg.model.detector.data_preprocessor == reference.data_preprocessor

    shrink_config(cfg, tmp_path).model.detector.backbone.init_cfg = reference.backbone.init_cfg
    model, urls = build_model(cfg.model, ['cat']), []
    pretrained_state = {
        name: torch.ones_like(value) for name, value in model.student.backbone.state_dict().items()
    }
    monkeypatch.setattr(
        'mmengine.runner.checkpoint.load_url', lambda url, **_: urls.append(url) or pretrained_state
    )
    model.init_weights()
    assert len(urls) == 1 and 'resnet50_msra' in urls[0]
    assert are_state_dicts_equal(model.teacher.backbone.state_dict(), pretrained_state)
