"""`init --weights`, `--backbone` and `--teacher`, through training, resuming and export."""

import json
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import torch
from mmdet.registry import MODELS
from mmengine import Config

import mmssod
from mmssod.apis.config_generation import sizing
from mmssod.apis.config_generation.weights import read_initial_weights
from mmssod.apis.train import build_runner, train_detector
from mmssod.cli import main
from mmssod.compat.configs import get_config_directory
from mmssod.config.load import load_config
from mmssod.data.formats import read_labeled
from mmssod.data.shapes import generate_shapes_dataset
from mmssod.engine.checkpoint import model_zoo
from mmssod.engine.checkpoint.loading import build_model
from tests.tiny import make_tiny_config
from tests.tiny_detr import save_tiny_detr

ZOO_HOST = 'https://download.openmmlab.com'
SMALL_RUN = ['data.scale=(64,64)', 'train_dataloader.batch_size=2']


@pytest.fixture(autouse=True)
def data_directory(shapes, tmp_path, monkeypatch):
    shutil.copytree(shapes, tmp_path / 'data')
    monkeypatch.chdir(tmp_path / 'data')
    monkeypatch.setenv('TORCH_HOME', str(tmp_path / 'torch'))


@pytest.fixture(scope='module')
def first_run(shapes, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp('first_run')
    train_detector(make_tiny_config('recommended', shapes, work_dir, train_cfg__max_iters=2))
    return str(work_dir)


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """Serve `served/`, and redirect the model zoo's URLs there."""
    handler = partial(SimpleHTTPRequestHandler, directory=str(tmp_path / 'data/served'))
    download = torch.hub.download_url_to_file
    with HTTPServer(('127.0.0.1', 0), handler) as server:
        url = f'http://127.0.0.1:{server.server_port}'
        monkeypatch.setattr(
            'torch.hub.download_url_to_file',
            lambda source, path, progress: download(source.replace(ZOO_HOST, url), path),
        )
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield url
        server.shutdown()


def run_init(*arguments, labeled=('labeled.json',), exit_code=0):
    data = ['--labeled', *labeled, '--val', 'val.json', '--unlabeled', 'unlabeled']
    assert main(['init', *data, '--preset', 'cpu', '--force', *arguments]) == exit_code
    return load_config('my.py') if exit_code == 0 else None


def run_all_commands(*options):
    """Train `my.py` for its 2 steps, resume it for another, predict and export."""
    train = ['train', 'my.py', '--work-dir', 'run', '--cfg-options', *SMALL_RUN, *options]
    assert main(train) == 0
    assert main([*train, 'train_cfg.max_iters=3', '--resume']) == 0
    assert Path('run/iter_3.pth').is_file()
    assert main(['predict', 'run', 'val', '-o', 'labels.json', '--min-score', '0']) == 0
    assert len(json.loads(Path('labels.json').read_text())['images']) == 6
    assert main(['export', 'run', '-o', 'model']) == 0
    assert mmssod.load('run').classes == load_config('my.py').data.classes


def save_mmdet_checkpoint(path, cfg, meta):
    """Save a random detector in the model zoo's non-zip format, and return its weights."""
    with MODELS.switch_scope_and_registry('mmdet'):
        weights = MODELS.build(cfg.model.copy()).state_dict()
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(dict(state_dict=weights, meta=meta), path, _use_new_zipfile_serialization=False)
    return weights


def load_tiny_rtmdet_config():
    cfg = Config.fromfile(get_config_directory('mmdet') / 'rtmdet/rtmdet_l_8xb32-300e_coco.py')
    cfg.model.backbone.update(deepen_factor=0.167, widen_factor=0.0625)
    cfg.model.neck.update(in_channels=[16, 32, 64], out_channels=16, num_csp_blocks=1)
    cfg.model.bbox_head.update(in_channels=16, feat_channels=16, num_classes=2)
    return cfg


def test_detr_trains_resumes_predicts_and_exports():
    reference = save_tiny_detr('detr').class_labels_classifier
    cfg = run_init('--weights', 'detr', '--steps', '2')
    assert cfg.model.detector.type == 'DETR' and cfg.optim_wrapper.clip_grad.max_norm == 0.1
    cfg.work_dir = 'initial'
    rows = build_runner(cfg).model.teacher.bbox_head.fc_cls.weight
    assert cfg.data.classes == ('disc', 'square', 'triangle')
    assert torch.equal(rows[[0, 2, 3]], reference.weight[[3, 1, 4]])
    run_all_commands()
    next_cfg = run_init('--weights', 'run')
    assert next_cfg.model.detector.to_dict() == {
        **cfg.model.detector.to_dict(),
        'backbone': {**cfg.model.detector.backbone, 'init_cfg': None},
    }
    assert next_cfg.optim_wrapper == cfg.optim_wrapper


def test_rtmdet_from_url_trains_resumes_predicts_and_exports(server_url):
    source = load_tiny_rtmdet_config()
    meta = dict(cfg=source.pretty_text, dataset_meta=dict(classes=('cat', 'square')))
    save_mmdet_checkpoint('served/a/epoch_1.pth', source, meta)
    cfg = run_init('--weights', f'{server_url}/a/epoch_1.pth', '--steps', '2')
    assert cfg.load_from == f'{server_url}/a/epoch_1.pth' and cfg.data.scale == (320, 320)
    run_all_commands('data.scale=(72,72)')  # not a multiple of the neck's strides
    # The cached file has the same base name.
    run_init('--weights', f'{server_url}/b/epoch_1.pth', exit_code=1)


def test_zoo_name_downloads_once_and_uses_packaged_config(server_url):
    name = 'rtmdet_tiny_8xb32-300e_coco'
    entry = model_zoo.read_model_zoo()[name]
    assert entry.url in (entry.config_file.parent / 'metafile.yml').read_text()
    path = Path('served' + entry.url.removeprefix(ZOO_HOST))
    source = Config.fromfile(entry.config_file)
    weights = save_mmdet_checkpoint(path, source, dict(config='model = dict(type="Outdated")'))
    cfg = run_init('--weights', name)
    assert cfg.load_from == name and cfg.train_cfg.max_iters == 600
    shutil.move(path, path.name)
    cfg.work_dir = 'run'
    key = 'backbone.stem.0.conv.weight'
    assert torch.equal(build_runner(cfg).model.student.state_dict()[key], weights[key])
    assert run_init('--weights', path.name).model == cfg.model


def test_zoo_index_has_every_metafile_name():
    zoo = model_zoo.read_model_zoo()
    assert {'faster-rcnn_r50_fpn_1x_coco', 'detr_r50_8xb2-150e_coco'} <= zoo.keys()
    assert len(zoo) > 500 and all(model.url.startswith('http') for model in zoo.values())


def test_mmdetection_2_mask_rcnn_becomes_faster_rcnn():
    source = Config.fromfile(get_config_directory('mmdet') / '_base_/models/mask-rcnn_r50_fpn.py')
    model = source.model
    model.backbone.update(depth=18, base_channels=4)
    model.neck.update(in_channels=[4, 8, 16, 32])
    model.roi_head.bbox_head.fc_out_channels = 8
    del model['data_preprocessor']
    source.img_norm_cfg = dict(mean=[1, 2, 3], std=[4, 5, 6], to_rgb=False)
    source.test_pipeline = [dict(type='MultiScaleFlipAug', img_scale=(416, 416))]
    save_mmdet_checkpoint('old.pth', source, dict(config=source.pretty_text))
    assert read_initial_weights('old.pth').data['scale'] == (416, 416)
    cfg = run_init('--weights', 'old.pth')
    detector = build_model(cfg.model, cfg.data.classes).student
    assert not detector.with_mask and detector.data_preprocessor.mean.flatten().tolist() == [
        1,
        2,
        3,
    ]


def test_sparse_rcnn_keeps_its_proposal_count():
    file = get_config_directory('mmdet') / 'sparse_rcnn/sparse-rcnn_r50_fpn_1x_coco.py'
    detector = Config.fromfile(file).model
    images = read_labeled('labeled.json').images
    assert sizing.get_box_count_overrides(detector, images) == ({}, 100)


def test_checkpoint_without_config_requires_weights_config(capsys):
    source = load_tiny_rtmdet_config()
    save_mmdet_checkpoint('bare.pth', source, {})
    run_init('--weights', 'bare.pth', exit_code=1)
    assert '--weights-config' in capsys.readouterr().err and not Path('my.py').exists()
    source.dump('source.py')
    assert run_init('--weights', 'bare.pth', '--weights-config', 'source.py').model.detector.neck
    source.model.neck.out_channels = source.model.bbox_head.in_channels = 8
    source.dump('source.py')
    run_init('--weights', 'bare.pth', '--weights-config', 'source.py', exit_code=1)
    assert 'another architecture' in capsys.readouterr().err


def test_stored_config_is_not_executed(capsys):
    Path('injected.py').write_text('open("marker", "w").close()')
    for text in ('import injected', 'model = dict(type="injected.Detector")'):
        torch.save(dict(state_dict=dict(weight=torch.ones(1)), meta=dict(cfg=text)), 'bad.pth')
        run_init('--weights', 'bad.pth', exit_code=1)
        assert '--weights-config' in capsys.readouterr().err
    assert not Path('marker').exists()


def test_next_round_adds_class_and_keeps_old_rows(first_run, capsys):
    generate_shapes_dataset(Path('round2'), labeled=9, unlabeled=1, val=1)
    coco = json.loads(Path('round2/labeled.json').read_text())
    coco['categories'][0]['name'] = 'arrow'
    Path('round2/labeled.json').write_text(json.dumps(coco))
    labeled = ['round2/labeled.json', 'labeled.json']
    cfg = run_init('--weights', first_run, '--steps', '2', labeled=labeled)
    assert cfg.data.classes == ('disc', 'square', 'triangle', 'arrow')
    assert cfg.model.burn_in > 0 and cfg.data.scale == (128, 128)
    cfg.work_dir = 'initial'
    old, new = (
        model.teacher.roi_head.bbox_head.fc_cls.weight
        for model in (mmssod.load(first_run).model, build_runner(cfg).model)
    )
    assert torch.equal(new[[0, 1, 2, 4]], old)
    run_all_commands()
    assert run_init('--weights', 'model').model.detector.backbone.base_channels == 8
    capsys.readouterr()
    assert run_init('--weights', 'run').model.burn_in == 0
    output = capsys.readouterr()
    assert 'will not detect them: arrow' in output.err and '--work-dir run2' in output.out


def test_next_round_keeps_tiling_and_intensity_range(first_run):
    content = torch.load(Path(first_run, 'iter_2.pth'))
    content['meta']['config']['data']['tiling'] = dict(size=64)
    content['meta']['intensity_range'] = (0.0, 4095.0)
    torch.save(content, 'tiled.pth')
    data = run_init('--weights', 'tiled.pth').data
    assert (data.tiling, data.intensity_range) == (dict(size=64), (0, 4095))


def test_method_changes_head_of_earlier_run(first_run):
    head = run_init(
        '--weights', first_run, '--method', 'ocl_rupl'
    ).model.detector.roi_head.bbox_head
    assert (head.type, head.fc_out_channels) == ('UncertaintyBBoxHead', 32)


def test_teacher_path_is_relative_to_config(first_run, tmp_path):
    shutil.copytree(first_run, 'large')
    assert run_init('--teacher', 'large').model.burn_in == 0
    moved = shutil.copytree('.', tmp_path / 'moved')
    labeler = load_config(moved / 'my.py').model.pseudo_labeler
    assert Path(labeler.checkpoint) == moved / 'large'


def test_backbone_with_teacher_trains_resumes_predicts_and_exports(first_run, tmp_path):
    run_init('--backbone', 'test_convnext', '--teacher', first_run, '--steps', '2')
    cache_directory = tmp_path / 'cache'
    run_all_commands(
        'model.detector.backbone.init_cfg=None', f'refinement.cache_dir={cache_directory}'
    )
    assert any(path.is_file() for path in cache_directory.rglob('*'))


@pytest.mark.parametrize('preset', ['cpu', 'gpu', 'paper'])
def test_backbone_config_builds(preset):
    cfg = run_init('--backbone', 'test_vit', '--preset', preset)
    detector = build_model(cfg.model, cfg.data.classes).student
    levels = detector.extract_feat(torch.zeros(1, 3, 128, 128))
    strides = cfg.model.detector.rpn_head.anchor_generator.strides
    assert [128 // level.shape[-1] for level in levels] == strides
    assert (
        cfg.optim_wrapper.optimizer.type == 'AdamW' and cfg.optim_wrapper.paramwise_cfg.layer_decay
    )


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (
            ['--weights', 'faster_rcnn_r50_fpn_1x_coco'],
            "Did you mean 'faster-rcnn_r50_fpn_1x_coco'",
        ),
        (['--weights', 'labeled'], 'holds no iter_N.pth'),
        (['--weights', 'labeled.json'], 'not a checkpoint'),
        (['--weights', 'a', '--backbone', 'b'], 'only one'),
        (['--weights-config', 'a.py'], 'requires --weights'),
        (['--teacher', 'absent'], 'absent'),
        (['--teacher', 'absent', '--method', 'supervised'], 'other than supervised'),
    ],
)
def test_invalid_arguments_write_nothing(capsys, arguments, message):
    run_init(*arguments, exit_code=1)
    assert message in capsys.readouterr().err and not Path('my.py').exists()
