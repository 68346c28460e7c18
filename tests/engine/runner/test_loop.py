"""Failure handling in the training loop."""

import json
import os
import resource
import signal
from copy import deepcopy

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from mmssod.apis.train import build_runner, train_detector
from mmssod.datasets import BatchPlan, ViewDataset
from mmssod.datasets.loader import build_batch_loader, iter_batches
from mmssod.engine.run_directory import RunDirectory
from mmssod.engine.runner.runtime_errors import translate_runtime_errors
from mmssod.errors import UserError
from tests.engine.subprocesses import assert_nested_equal, load_checkpoint_state


def read_warnings(work_dir):
    return [record['message'] for record in RunDirectory(work_dir).read_history('warning')]


def make_fault_options(steps, kind='loss'):
    return dict(model__terms__non_finite=dict(type='NonFiniteLossTerm', steps=steps, kind=kind))


@pytest.mark.parametrize(
    ('kind', 'expected_source'),
    [
        ('loss', 'loss (non_finite)'),
        ('gradient', 'gradient'),
        ('buffer', 'terms.non_finite.memory'),
    ],
)
def test_single_non_finite_step_is_rolled_back(make_config, tmp_path, kind, expected_source):
    checkpoint_options = dict(default_hooks__checkpoint=dict(interval=1, max_keep_ckpts=-1))
    train_detector(
        make_config(
            'combined',
            train_cfg__max_iters=5,
            **checkpoint_options,
            **make_fault_options([3], kind),
        )
    )
    before, skipped, after = (load_checkpoint_state(tmp_path / 'run', step) for step in (3, 4, 5))
    assert_nested_equal(skipped['state_dict'], before['state_dict'])
    assert_nested_equal(skipped['optimizer']['state'], before['optimizer']['state'])
    assert after['state_dict']['terms.non_finite.memory'] == 4
    [warning] = read_warnings(tmp_path / 'run')
    assert f'Step 4 is skipped: a non-finite {expected_source} on the images' in warning


@pytest.mark.parametrize(('steps', 'last_step'), [([1, 2, 3], 4), (list(range(0, 30, 2)), 19)])
def test_repeated_non_finite_steps_abort_training(make_config, steps, last_step):
    message = (
        rf'stopped at step {last_step} .* loss \(non_finite\) on the images .*labeled/000\d\.jpg'
    )
    with pytest.raises(UserError, match=message):
        train_detector(make_config(train_cfg__max_iters=30, **make_fault_options(steps)))


def test_divergence_leaves_only_finite_checkpoints(make_config, tmp_path):
    options = dict(default_hooks__checkpoint__interval=1, optim_wrapper__optimizer__lr=1e12)
    with pytest.raises(UserError, match='non-finite'):
        train_detector(make_config('combined', model__burn_in=0, **options))
    steps = RunDirectory(tmp_path / 'run').list_checkpoint_steps()
    assert steps and not (tmp_path / 'run' / 'metrics.json').exists()
    for step in steps:
        assert all(
            t.isfinite().all()
            for t in load_checkpoint_state(tmp_path / 'run', step)['state_dict'].values()
        )


def test_out_of_memory_reports_remedy_and_saves_checkpoint(make_config, tmp_path):
    with pytest.raises(UserError, match=r'Out of memory: try --amp, a smaller train_dataloader'):
        train_detector(make_config(**make_fault_options([3], 'memory')))
    train_detector(make_config(name='reference', train_cfg__max_iters=3, **make_fault_options([])))
    emergency_state, expected_state = (
        load_checkpoint_state(tmp_path / name, 3) for name in ('run', 'reference')
    )
    assert_nested_equal(emergency_state, expected_state)


class FailingWorker:
    def __init__(self, fault):
        self.fault = fault

    def __getitem__(self, index):
        if self.fault == 'killed':
            os.kill(os.getpid(), signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # simulates a full /dev/shm
        return {'views': [torch.ones(10_000)]}


@pytest.mark.parametrize('fault', ['killed', 'shared memory'])
def test_worker_failure_raises_user_error_without_hanging(fault):
    loader = build_batch_loader(FailingWorker(fault), [0], num_workers=1)
    loader.timeout = 60
    with pytest.raises(UserError, match=fault), translate_runtime_errors():
        list(iter_batches(loader))


@pytest.mark.parametrize(('part', 'split_name'), [('labeled', 'labeled'), ('val', 'validation')])
def test_missing_and_truncated_images_are_reported_before_training(
    make_config, shapes_copy, part, split_name
):
    (shapes_copy / part / '0001.jpg').unlink()
    truncated = shapes_copy / part / '0002.jpg'
    truncated.write_bytes(truncated.read_bytes()[:1500])
    message = (
        rf'2 of 6 {split_name} images cannot be read .*0001.jpg: the file is missing.*0002.jpg'
    )
    with pytest.raises(UserError, match=message):
        build_runner(make_config(root=shapes_copy))


def test_labeled_image_deleted_during_training_saves_checkpoint(make_config, tmp_path, shapes_copy):
    runner = build_runner(make_config(root=shapes_copy))
    deleted_index = list(runner.train_loop.dataloader.sampler)[2].labeled[0]
    os.unlink(runner.data.labeled.paths[deleted_index])
    with pytest.raises(UserError, match='the file is missing'):
        runner.fit()
    assert RunDirectory(tmp_path / 'run').list_checkpoint_steps() == [2]


def test_unreadable_unlabeled_image_is_reported_once_per_run(make_config, tmp_path, shapes_copy):
    (shapes_copy / 'unlabeled' / '0003.jpg').write_bytes(b'')
    options = dict(
        root=shapes_copy, model__burn_in=0, train_dataloader__sampler__source_ratio=(1, 3)
    )
    for steps in (4, 8):
        train_detector(
            make_config('soft_teacher', resume=True, train_cfg__max_iters=steps, **options)
        )
    [warning] = read_warnings(tmp_path / 'run')
    assert warning.endswith('0003.jpg is skipped: the file is empty.')


@pytest.mark.parametrize(('count', 'message'), [(6, 'could not be used'), (10, 'in a row')])
def test_too_many_unreadable_images_abort_training(
    make_config, tmp_path, shapes_copy, count, message
):
    for path in sorted((shapes_copy / 'unlabeled').iterdir())[:count]:
        path.write_text('not an image')
    with pytest.raises(UserError, match=message):
        train_detector(make_config('soft_teacher', root=shapes_copy))
    assert RunDirectory(tmp_path / 'run').list_checkpoint_steps()[0] >= 2


def write_unusual_images(root):
    """Write images in unusual formats; return how many, from the first, show a bright box."""
    gray = np.zeros((96, 128), np.uint8)
    gray[10:40, 70:120] = 255
    upright, exif = Image.fromarray(gray), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    images_by_name = {
        'gray.png': upright,
        'cmyk.jpg': upright.convert('CMYK'),
        'rgba.png': upright.convert('RGBA'),
        'uint16.png': Image.fromarray(gray.astype(np.uint16) * 257),
        'rotated.jpg': upright.convert('RGB').transpose(Image.Transpose.ROTATE_90),
        'single_pixel.png': Image.new('RGB', (1, 1)),
        'negative.png': Image.new('RGB', (400, 3)),
    }
    images = []
    for number, (name, image) in enumerate(images_by_name.items()):
        for split in ('labeled', 'unlabeled'):
            image.save(root / split / name, **({'exif': exif} if 'rotated' in name else {}))
        width, height = image.size[:: -1 if 'rotated' in name else 1]
        images.append(dict(id=number, file_name=name, width=width, height=height))
    image_boxes = [(n, [70, 10, 50, 30]) for n in range(5)] + [(5, [0, 0, 9, 9]), (6, [5, 1, 0, 0])]
    boxes = [dict(id=n, image_id=n, category_id=1, bbox=box) for n, box in image_boxes]
    coco = json.loads((root / 'labeled.json').read_text())
    (root / 'labeled.json').write_text(json.dumps(dict(coco, images=images, annotations=boxes)))
    return 5


def test_unusual_image_formats_keep_boxes_aligned(make_config, tmp_path, shapes_copy):
    box_image_count = write_unusual_images(shapes_copy)
    for path in (shapes_copy / 'unlabeled').glob('0*.jpg'):
        path.unlink()
    cfg = make_config(
        'combined', root=shapes_copy, train_dataloader__batch_size=6, model__burn_in=0
    )
    cfg.views.labeled.pipeline = deepcopy(cfg.views.weak.pipeline)
    cfg.train_cfg.max_iters = 3
    runner = build_runner(cfg)
    assert (len(runner.data.labeled), runner.data.dropped) == (7, 1)
    assert runner.data.labeled.boxes[-1].tolist() == [0, 0, 1, 1]
    dataset: ViewDataset = runner.train_loop.dataloader.dataset
    view = dataset[BatchPlan(0, True, (0, 0, 0), list(range(box_image_count)), [])]['views'][
        'labeled'
    ]
    for pixels, box, matrix in zip(view['pixels'], view['boxes'], view['matrices']):
        corners = box.view(2, 2) @ matrix[:2, :2].T + matrix[:2, 2]
        foreground_points = (pixels.min(-1).values > 128).nonzero().flip(1).float()
        visible_box = torch.stack([foreground_points.amin(0), foreground_points.amax(0) + 1])
        torch.testing.assert_close(corners.sort(0).values, visible_box, atol=1.01, rtol=0)
    runner.fit()
    assert read_warnings(tmp_path / 'run') == []
