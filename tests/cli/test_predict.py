import json
import multiprocessing
import os
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask

import mmssod
from mmssod.apis.train import train_detector
from mmssod.cli import main
from mmssod.data.formats import read_labeled, read_unlabeled
from mmssod.data.formats.writers import Writer
from mmssod.data.video import VideoReader, VideoWriter
from mmssod.models.refiners import calibration
from mmssod.utils import memory
from tests.runs import CLASSES, make_run
from tests.tiny import make_tiny_config
from tests.tiny_refiners import save_tiny_networks

NAMES = ['a.jpg', 'a.png', 'b.jpg', 'deep/a.jpg']


@pytest.fixture(scope='module')
def run(shapes, tmp_path_factory):
    return str(make_run('sigmas', shapes, tmp_path_factory.mktemp('run')))


@pytest.fixture(autouse=True)
def image_directory(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = tmp_path / 'photos'
    (directory / 'deep').mkdir(parents=True)
    for index, name in enumerate(NAMES):
        size = (150, 80) if index % 2 else (90, 140)
        Image.open(shapes / f'val/000{index}.jpg').resize(size).save(directory / name)
    (directory / 'aa.jpg').write_bytes((directory / 'a.jpg').read_bytes()[:900])
    return directory


def test_coco_output_lists_readable_images_with_sigmas(run, tmp_path, capsys):
    assert main(['predict', run, 'photos', 'photos/b.jpg', '--batch-size', '3']) == 0
    assert 'aa.jpg: it is damaged' in capsys.readouterr().err
    coco = json.loads((tmp_path / 'predictions.json').read_text())
    assert [image['file_name'] for image in coco['images']] == NAMES
    assert tuple(category['name'] for category in coco['categories']) == CLASSES
    for image, prediction in zip(coco['images'], mmssod.load(run)([f'photos/{n}' for n in NAMES])):
        rows = [row for row in coco['annotations'] if row['image_id'] == image['id']]
        assert len(rows) == len(prediction) > 0
        np.testing.assert_allclose(
            [row['bbox'][:2] for row in rows], prediction.boxes[:, :2], atol=0.02
        )
        np.testing.assert_allclose([row['sigmas'] for row in rows], prediction.sigmas, rtol=1e-3)


@pytest.mark.parametrize('format', ['yolo', 'voc'])
def test_label_directories_round_trip(run, format):
    assert main(['predict', run, 'photos/b.jpg', '--format', format, '-o', 'labels']) == 0
    expected = mmssod.load(run)('photos/b.jpg').boxes
    np.testing.assert_allclose(read_labeled('labels').images.boxes, expected, atol=0.02)


def test_predict_refine_writes_refined_detections(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, 'MIN_DISAGREEMENT_RATIO', 0)  # enables both refiners
    monkeypatch.setattr(calibration, 'MAX_ERROR', 1)
    cfg = make_tiny_config('refined', shapes, 'run', train_cfg__max_iters=3)
    cfg.model.refiners, cfg.refinement = save_tiny_networks(tmp_path), dict(cache_size_gb=0)
    train_detector(cfg)
    assert main(['predict', 'run', 'photos/b.jpg', '--min-score', '0', '--refine']) == 0
    rows = json.loads((tmp_path / 'predictions.json').read_text())['annotations']
    refined, unrefined = (
        mmssod.load('run', refine=refine)('photos/b.jpg', 0) for refine in (True, False)
    )
    assert len(rows) == len(refined) > 0
    assert refined.scores.tolist() != unrefined.scores.tolist()
    np.testing.assert_allclose([row['bbox'][:2] for row in rows], refined.boxes[:, :2], atol=0.02)
    np.testing.assert_allclose([row['score'] for row in rows], refined.scores, atol=1e-3)


def test_predict_writes_visualizations_and_ranking(run, image_directory, tmp_path):
    command = ['predict', run, 'photos', '--draw', 'photos/drawn', '--rank', 'next.txt']
    for _ in range(2):  # The second call replaces the outputs, and does not read them as input.
        assert main([*command, '--min-score', '1']) == 0
    visualization_paths = sorted(
        str(f.relative_to(image_directory / 'drawn'))
        for f in image_directory.glob('drawn/**/*.jpg')
    )
    assert visualization_paths == ['a.jpg', 'a.png.jpg', 'b.jpg', 'deep/a.jpg']
    ranked = list(read_unlabeled('next.txt').paths)
    assert sorted(ranked) == [str(image_directory / name) for name in NAMES]
    uncertainties = [
        (prediction.scores - prediction.scores**2).sum()
        for prediction in mmssod.load(run)(ranked, 0)
    ]
    assert (np.diff(uncertainties) < 0).all()
    without_boxes = np.asarray(Image.open(image_directory / 'drawn/b.jpg'))
    assert main(command) == 0
    assert (np.asarray(Image.open(image_directory / 'drawn/b.jpg')) != without_boxes).any()


@pytest.mark.parametrize(
    'arguments, message',
    [
        (['photos', '--draw', 'photos'], 'holds something other'),
        (['photos', '--rank', 'photos/a.jpg'], 'holds something other'),
        (['photos', '--rank', 'predictions.json'], 'overlap'),
        (['photos', '-o', 'labels'], '--format yolo'),
        (['photos', '--min-score', '30'], 'from 0 to 1'),
        (['photos/aa.jpg'], 'None of the 1 images'),
        (['absent'], 'absent'),
        (['photos', '--frame-stride', '0'], 'at least 1'),
        (['photos', '--tile', '2'], 'tile must be'),
        (['photos', '--draw', 'drawn.mp4'], 'names one video'),
    ],
)
def test_predict_rejects_invalid_arguments_without_writing(
    run, image_directory, tmp_path, capsys, arguments, message
):
    def snapshot_files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob('*')}

    before = snapshot_files()
    assert main(['predict', run, *arguments]) == 1
    assert message in capsys.readouterr().err and snapshot_files() == before


@pytest.mark.parametrize('workers', ['0', '1'])
def test_sigterm_removes_staging_directories(run, workers, tmp_path, monkeypatch):
    def terminate(*_):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL  # which would kill pytest
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Writer, 'add', terminate)
    children = multiprocessing.active_children()
    with pytest.raises(SystemExit) as exception_info:
        main(['predict', run, 'photos', '--draw', 'drawn', '--workers', workers])
    assert exception_info.value.code == 143 and os.listdir(tmp_path) == ['photos']
    assert set(multiprocessing.active_children()) <= set(children)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_unsupported_files_are_counted(run, image_directory, capsys):
    for name in ('a.DNG', 'deep/b.dng', 'c.jxl'):
        (image_directory / name).write_bytes(b'raw')
    assert main(['predict', run, 'photos']) == 0
    assert '3 files are not in a supported image format: 2 .dng, 1 .jxl.' in capsys.readouterr().out


def test_only_the_command_changes_malloc_settings(run, monkeypatch):
    calls = []
    monkeypatch.setattr(memory, 'configure_malloc_pool', lambda: calls.append('tuned'))
    monkeypatch.setattr(memory, '_is_tuning_enabled', False)
    mmssod.load(run, device='cpu')('photos/a.jpg')
    assert calls == []
    assert main(['predict', run, 'photos/a.jpg', '--device', 'cpu']) == 0
    assert calls == ['tuned']


def write_video(path, frame_count):
    generator = np.random.default_rng(0)
    with VideoWriter(path, 10) as writer:
        for index in range(frame_count):
            writer.write(generator.integers(256, size=(48, 64, 3), dtype=np.uint8), index / 10)


def test_videos_give_labels_per_frame_and_drawn_videos(run, image_directory, tmp_path, capsys):
    write_video(image_directory / 'deep/clip.mov', 7)
    (image_directory / 'empty.mp4').touch()
    assert main(['predict', run, 'photos', '--frame-stride', '3', '--draw', 'drawn']) == 0
    output = capsys.readouterr()
    assert '4 images and 3 video frames' in output.out and 'empty.mp4: ' in output.err
    entries = json.loads((tmp_path / 'predictions.json').read_text())['images'][len(NAMES) :]
    expected = [(0, 0), (3, 0.3), (6, 0.6)]
    assert [(entry['frame_index'], entry['timestamp']) for entry in entries] == expected
    frames = list(VideoReader('drawn/deep/clip.mov.mp4'))
    assert [frame.timestamp for frame in frames] == pytest.approx([0, 0.3, 0.6])
    assert frames[0].image.shape == (48, 64, 3)
    assert main(['predict', run, 'photos/deep/clip.mov', '--rank', 'next.txt']) == 1
    assert main(['predict', run, 'photos', '--rank', 'next.txt']) == 0
    assert len((tmp_path / 'next.txt').read_text().splitlines()[1:]) == len(NAMES)


def test_truncated_video_is_drawn_into_a_file_with_a_warning(run, tmp_path, capsys):
    write_video(video := tmp_path / 'clip.mkv', 20)
    content = video.read_bytes()[: video.stat().st_size // 2]
    video.write_bytes(content)
    assert main(['predict', run, 'clip.mkv', '--draw', 'drawn.mp4']) == 0
    assert 'truncated' in capsys.readouterr().err
    frame_count = len(json.loads((tmp_path / 'predictions.json').read_text())['images'])
    assert 0 < frame_count == len(list(VideoReader('drawn.mp4'))) < 20
    assert main(['predict', run, 'clip.mkv', '--draw', 'clip.mkv']) == 1
    assert video.read_bytes() == content and not list(tmp_path.glob('.mmssod-*'))


def test_oversized_image_is_reported_unless_tiled(run, capsys):
    Image.new('RGB', (800, 100)).save('large.png')
    assert main(['predict', run, 'large.png']) == 0
    assert 'pass --tile' in capsys.readouterr().err
    assert main(['predict', run, 'large.png', '--tile']) == 0
    output = capsys.readouterr()
    assert 'on tiles of 128 x 96' in output.out and '--tile' not in output.err


def test_image_longer_than_a_jpeg_allows_is_drawn(run):
    Image.new('RGB', (66_000, 40)).save('scan.png')
    assert main(['predict', run, 'scan.png', '--tile', '40000', '--draw', 'drawn']) == 0
    saved = mmssod.load(run, tile=False)('scan.png').save('saved.jpg')
    assert Image.open('drawn/scan.png.jpg').size == Image.open(saved).size == (65_500, 40)


def test_masks_use_sam_refiner_of_run(shapes, tmp_path, capsys):
    checkpoint = make_run('plain', shapes, tmp_path / 'run') / 'iter_1.pth'
    content = torch.load(checkpoint)
    content['meta']['config']['model']['refiners'] = save_tiny_networks(tmp_path)
    torch.save(content, checkpoint)
    command = ['predict', 'run', 'photos/b.jpg', '--masks', '--min-score', '0']
    assert main([*command, '--draw', 'drawn']) == 0
    rows = json.loads((tmp_path / 'predictions.json').read_text())['annotations']
    for row in rows:
        points, (x, y, width, height) = np.reshape(row['segmentation'], (-1, 2)), row['bbox']
        assert len(points) >= 3
        assert (points >= (x - 0.02, y - 0.02)).all()
        assert (points <= (x + width + 0.02, y + height + 0.02)).all()
    model = mmssod.load('run', masks=True)
    masks = model('photos/b.jpg', 0).to_supervision().mask
    largest = max(range(len(rows)), key=lambda index: rows[index]['area'])
    (expected,) = coco_mask.frPyObjects(rows[largest]['segmentation'], *masks.shape[1:])
    assert len(masks) == len(rows)
    assert (masks[largest] == coco_mask.decode(expected)).mean() > 0.95
    assert len(model('photos/b.jpg', 1).polygons) == 0
    assert main([*command, '--format', 'voc']) == 1
    assert 'cannot store the polygons' in capsys.readouterr().err
