import json
import shutil

import cv2
import pytest
import torch

import mmssod
from mmssod.cli import main
from mmssod.config.load import load_config
from mmssod.data.load import load_data
from mmssod.engine.checkpoint.loading import build_model
from mmssod.engine.optimizers.builder import get_autocast_dtype


@pytest.fixture(autouse=True)
def data_directory(shapes, tmp_path, monkeypatch):
    shutil.copytree(shapes, tmp_path / 'data')
    monkeypatch.chdir(tmp_path / 'data')
    return tmp_path / 'data'


def run_init(*arguments, labeled='labeled.json', preset='cpu'):
    assert main(['init', '--labeled', labeled, '--preset', preset, *arguments]) == 0
    return load_config('my.py')


def edit_coco_file(file, edit):
    coco = json.loads(file.read_text())
    edit(coco)
    file.write_text(json.dumps(coco))


def test_generated_config_trains_from_another_directory(data_directory, monkeypatch, capsys):
    def shrink_boxes(coco):
        for row in coco['annotations']:
            row['bbox'][2:] = 4, 4

    edit_coco_file(data_directory / 'labeled.json', shrink_boxes)
    cfg = run_init('--unlabeled', 'unlabeled', '--steps', '2')
    assert 'scores will be rough' in capsys.readouterr().err
    assert cfg.model.detector.neck.start_level == 0 and cfg.model.burn_in == 1
    monkeypatch.chdir(data_directory.parent)
    backbone = 'model.detector.backbone'
    tiny_options = [f'{backbone}.init_cfg=None', f'{backbone}.base_channels=8']
    tiny_options += [
        'model.detector.neck.in_channels=[8,16,32,64]',
        'train_dataloader.batch_size=2',
    ]
    assert main(['train', 'data/my.py', '--work-dir', 'run', '--cfg-options', *tiny_options]) == 0
    assert mmssod.load('run').classes == cfg.data.classes


def test_init_escapes_class_names_and_paths(data_directory):
    names, directory = (
        ["{{ fileDirname }}'", '{{$HOME:x}}\n"', '{{_base_.data}}\\'],
        '~{{$HOME:x}} é',
    )

    def rename_classes(coco):
        for category, name in zip(coco['categories'], names):
            category['name'] = name

    edit_coco_file(data_directory / 'labeled.json', rename_classes)
    (data_directory / 'unlabeled').rename(directory)
    data = load_data(run_init('--unlabeled', f'./{directory}').data)
    assert list(data.classes[:3]) == names and len(data.unlabeled) == 10


def test_init_adds_validation_classes_and_excludes_duplicates(data_directory, capsys):
    def rename_classes(coco):
        category_id = coco['annotations'][0]['category_id']
        for category in coco['categories']:
            category['name'] = 'star' if category['id'] == category_id else category['name'].upper()

    edit_coco_file(data_directory / 'val.json', rename_classes)
    shutil.copy('val/0000.jpg', 'unlabeled/renamed.jpg')
    data = load_data(run_init('--val', 'val.json', '--unlabeled', 'unlabeled').data)
    labeled_classes = [
        category['name']
        for category in json.loads((data_directory / 'labeled.json').read_text())['categories']
    ]
    assert list(data.classes) == [*labeled_classes, 'star']
    assert (len(data.labeled), len(data.unlabeled), len(data.val)) == (6, 10, 6)
    assert 'renamed.jpg: is a copy' in capsys.readouterr().err


@pytest.mark.parametrize('preset', ['cpu', 'gpu', 'paper'])
def test_init_rescales_schedule_to_steps(preset):
    cfg = run_init(
        '--unlabeled', 'unlabeled', '--steps', '900', '--method', 'ocl_rupl', preset=preset
    )
    assert cfg.train_cfg.max_iters == 900 and 0 < cfg.model.burn_in <= 600
    assert 150 < cfg.train_cfg.val_interval <= 225 and cfg.param_scheduler[0].end <= 90
    assert cfg.model.burn_in % cfg.train_cfg.val_interval == 0
    assert 1 / (1 - cfg.default_hooks.ema.keep) == pytest.approx(150, rel=0.01)
    assert cfg.model.detector.backbone.depth == (18 if preset == 'cpu' else 50)


@pytest.mark.parametrize(
    ('preset', 'expected'), [('cpu', [280, 384]), ('gpu', [560, 1024]), ('paper', [560, 1024])]
)
def test_refined_method_is_available_on_every_preset(preset, expected):
    cfg = run_init('--unlabeled', 'unlabeled', '--method', 'refined', preset=preset)
    refiners = build_model(cfg.model, cfg.data.classes).refiners
    assert [refiners[name].input_size for name in ('patches', 'sam')] == expected


def test_paper_preset_preserves_schedule_proportions():
    cfg = run_init('--unlabeled', 'unlabeled', '--method', 'soft_teacher', preset='paper')
    assert (cfg.train_cfg.max_iters, cfg.data.scale) == (180000, (1333, 800))
    assert cfg.default_hooks.ema.keep == 0.999
    cfg = run_init('--steps', '18000', '--force', preset='paper')
    assert cfg.param_scheduler[1].milestones == [12000, 16000]


@pytest.mark.parametrize('preset', ['cpu', 'gpu'])
def test_init_without_unlabeled_images_writes_default_baseline(preset):
    supervised = run_init(preset=preset)
    assert build_model(supervised.model, supervised.data.classes).views == ['labeled']
    default = run_init('--unlabeled', 'unlabeled', '--force', preset=preset)
    assert default.model.filters.cls.presence.type == 'PresenceFilter'
    for key in ('views', 'optim_wrapper', 'train_cfg', 'default_hooks'):
        assert supervised[key] == default[key]


def test_presence_window_covers_labeled_image_count(data_directory):
    def add_images(coco):
        for image_id in range(1000, 1600):
            shutil.copy('labeled/0000.jpg', f'labeled/{image_id}.jpg')
            coco['images'].append(dict(coco['images'][0], id=image_id, file_name=f'{image_id}.jpg'))

    edit_coco_file(data_directory / 'labeled.json', add_images)
    cfg = run_init('--unlabeled', 'unlabeled', '--val', 'val.json')
    assert cfg.model.filters.cls.presence.window == 606


def test_cpu_preset_defaults_to_recipe_schedule():
    cfg, recipe = run_init('--unlabeled', 'unlabeled'), load_config('mmssod::small/recommended.py')
    assert cfg.model.burn_in == recipe.model.burn_in
    recipe.optim_wrapper.type = 'AmpOptimWrapper'
    for key in ('optim_wrapper', 'param_scheduler', 'train_cfg', 'default_hooks'):
        assert cfg[key] == recipe[key]


@pytest.mark.parametrize(('side', 'min_factor'), [(60, 0.5), (25, 0.8), (6, 0.95)])
def test_init_limits_downscaling_of_small_boxes(data_directory, side, min_factor):
    def resize_boxes(coco):
        for row in coco['annotations']:
            row['bbox'] = [0, 0, side, side]

    edit_coco_file(data_directory / 'labeled.json', resize_boxes)
    views = run_init('--unlabeled', 'unlabeled').views
    assert (
        views.strong.pipeline[-1].factor == views.labeled.pipeline[-1].factor == (min_factor, 1.6)
    )
    assert views.weak.pipeline[0].long_side == (max(min_factor, 0.6), 1.1)


def test_init_disables_solarize_for_grayscale_images(data_directory):
    def get_color_ops(cfg):
        transforms = [transform for view in cfg.views.values() for transform in view.pipeline]
        return [
            transform.get('ops') for transform in transforms if transform.type == 'RandomColourOp'
        ]

    arguments = ['--unlabeled', 'unlabeled', '--method', 'soft_teacher', '--force']
    assert get_color_ops(run_init(*arguments)) == [None, None]
    for file in data_directory.glob('labeled/*.jpg'):
        cv2.imwrite(str(file), cv2.imread(str(file), cv2.IMREAD_GRAYSCALE))
    assert ['solarize' in ops for ops in get_color_ops(run_init(*arguments))] == [False, False]


@pytest.mark.parametrize(
    'arguments, message',
    [
        (['-o', 'existing.py'], '--force'),
        (['-o', 'my.json'], 'ends in .py'),
        (['--method', 'soft-teacher'], "Did you mean 'soft_teacher'"),
        (['--method', 'combined'], '--unlabeled'),
        (['--steps', '0'], 'at least 1'),
        (['--unlabeled', 'absent'], 'absent'),
        (['--val', 'labeled.json'], 'also a validation image'),
        (['--val', 'val.json', '--unlabeled', 'val'], 'Every --unlabeled image'),
    ],
)
def test_init_rejects_invalid_arguments_without_writing(data_directory, capsys, arguments, message):
    (data_directory / 'existing.py').write_text('existing')
    assert main(['init', '--labeled', 'labeled.json', '--preset', 'cpu', *arguments]) == 1
    assert message in capsys.readouterr().err
    assert (data_directory / 'existing.py').read_text() == 'existing' and not (
        data_directory / 'my.py'
    ).exists()


def test_init_reports_missing_image(data_directory, capsys):
    (data_directory / 'labeled/0002.jpg').unlink()
    assert main(['init', '--labeled', 'labeled.json', '--images', 'labeled']) == 1
    assert '0002.jpg' in capsys.readouterr().err


def test_short_cpu_run_preserves_labeled_sample_count():
    def count_labeled_samples(cfg):
        labeled, unlabeled = cfg.train_dataloader.sampler.source_ratio
        fraction = labeled / (labeled + unlabeled)
        return cfg.train_cfg.max_iters * cfg.train_dataloader.batch_size * fraction

    arguments = ['--unlabeled', 'unlabeled', '--method', 'soft_teacher', '--force']
    default, short = run_init(*arguments), run_init(*arguments, '--steps', '600')
    assert count_labeled_samples(short) == pytest.approx(count_labeled_samples(default))
    assert short.model.burn_in == pytest.approx(default.model.burn_in, abs=3)
    assert short.model.terms.pseudo.weight == 0.5 < default.model.terms.pseudo.weight


@pytest.mark.parametrize('preset', ['cpu', 'gpu', 'paper'])
def test_init_selects_precision_at_training_time(preset, monkeypatch):
    wrapper = run_init(preset=preset).optim_wrapper
    dtypes = []
    for has_bfloat16 in (False, True):
        monkeypatch.setattr('torch.cpu._is_avx512_bf16_supported', lambda value=has_bfloat16: value)
        dtypes.append(get_autocast_dtype(wrapper, torch.device('cpu')))
    assert dtypes == [torch.float32, torch.float32 if preset == 'paper' else torch.bfloat16]


def test_init_tiles_large_images_with_small_boxes(data_directory, capsys):
    def enlarge_images(coco):
        for image in coco['images']:
            path = f'labeled/{image["file_name"]}'
            cv2.imwrite(path, cv2.resize(cv2.imread(path), (1600, 1200)))
            image.update(width=1600, height=1200)
        for row in coco['annotations']:
            row['bbox'][2:] = 20, 20

    edit_coco_file(data_directory / 'labeled.json', enlarge_images)
    cfg = run_init('--val', 'val.json')
    assert cfg.data.scale == (cfg.data.tiling.size,) * 2 and '--no-tile' in capsys.readouterr().err
    assert 'tiling' not in run_init('--val', 'val.json', '--no-tile', '--force').data
