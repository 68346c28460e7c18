import io
import pickle
import shutil
import subprocess
import sys
import threading
import warnings

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import mmssod
from mmssod.data.video import VideoReader, VideoWriter
from mmssod.errors import UserError
from tests.runs import CLASSES, make_run


@pytest.fixture(scope='module')
def detector(shapes, tmp_path_factory):
    directory = tmp_path_factory.mktemp('runs')
    return mmssod.load(
        shutil.move(make_run('sigmas', shapes, directory / 'run'), directory / 'moved')
    )


def assert_predictions_close(first, second):
    assert first.names == second.names and len(first)
    np.testing.assert_allclose(first.boxes, second.boxes, atol=0.01)
    np.testing.assert_allclose(first.sigmas, second.sigmas, rtol=1e-3)


def test_package_import_does_not_import_torch():
    code = 'import sys, mmssod; mmssod.load; sys.exit("torch" in sys.modules)'
    subprocess.run([sys.executable, '-c', code], check=True)


def test_all_image_types_give_same_predictions_in_order(detector, shapes, tmp_path):
    image = cv2.imread(str(shapes / 'val/0000.jpg'))
    arrays = [cv2.resize(image, size) for size in [(200, 90), (70, 160), (201, 90), (201, 90)]]
    paths = [tmp_path / f'{index}.png' for index in range(len(arrays))]
    for path, array in zip(paths, arrays):
        cv2.imwrite(str(path), array)
    expected = [detector(path) for path in paths]
    mixed = [arrays[0], str(paths[1]), Image.open(paths[2]), arrays[3]]
    for images in (paths, arrays, iter(mixed)):
        for pair in zip(detector(images), expected, strict=True):
            assert_predictions_close(*pair)
    assert_predictions_close(detector(np.stack(arrays[2:]))[1], expected[3])
    assert_predictions_close(detector(image[..., 0]), detector(image[..., [0, 0, 0]]))
    assert detector([]) == []


def test_reused_frame_buffer_is_copied(detector, shapes):
    frames = [cv2.resize(cv2.imread(str(shapes / f'val/000{n}.jpg')), (128, 96)) for n in (0, 1)]

    def iter_frames(buffer):
        for frame in frames:
            buffer[:] = frame
            yield buffer

    assert_predictions_close(detector(iter_frames(frames[0].copy()))[0], detector(frames[0]))


def test_prediction_has_names_and_is_sorted_and_thresholded(detector, shapes):
    unfiltered = detector(shapes / 'val/0000.jpg', min_score=0)
    assert unfiltered.names == [CLASSES[label] for label in unfiltered.labels]
    assert (np.diff(unfiltered.scores) <= 0).all()
    assert len(detector(shapes / 'val/0000.jpg', min_score=float(unfiltered.scores[2]))) == 3
    empty = detector(shapes / 'val/0000.jpg', min_score=1)
    assert empty.boxes.shape == empty.sigmas.shape == (0, 4)


@pytest.mark.parametrize(
    'image, message',
    [
        (np.zeros((9, 9, 3), np.float32), 'not float32'),
        (np.zeros((3, 9, 9), np.uint8), r'shape \(3, 9, 9\)'),
        (np.zeros((0, 9, 3), np.uint8), 'shape'),
        (None, 'not NoneType'),
        ('absent.jpg', 'missing'),
        ('absent.mp4', 'cannot be read as a video'),
    ],
)
def test_invalid_image_is_rejected(detector, image, message):
    with pytest.raises(UserError, match=message):
        detector(image)


def test_load_rejects_invalid_arguments(detector, tmp_path):
    for run, options, message in [
        (tmp_path / 'absent', {}, 'no run directory'),
        (tmp_path, {}, 'holds no iter_N.pth'),
        (detector.checkpoint, dict(device='gpu'), 'device gpu'),
        (detector.checkpoint, dict(config='absent.py'), 'no config file'),
        (detector.checkpoint, dict(config='mmssod::demo.py'), 'another architecture'),
    ]:
        with pytest.raises(UserError, match=message):
            mmssod.load(run, **options)


@pytest.fixture
def video(shapes, tmp_path):
    with VideoWriter(tmp_path / 'clip.mp4') as writer:
        for index, timestamp in enumerate([0, 0.1, 0.5, 0.6, 2]):
            image = cv2.imread(str(shapes / f'val/000{index}.jpg'))
            writer.write(cv2.resize(image, (128, 96)), timestamp)
    return tmp_path / 'clip.mp4'


def test_video_gives_a_prediction_per_frame(detector, video):
    frames = [frame.image for frame in VideoReader(video)]
    assert [prediction.frame_index for prediction in detector.stream(str(video))] == [0, 1, 2, 3, 4]
    predictions = detector(video, frame_stride=2)
    assert [prediction.timestamp for prediction in predictions] == pytest.approx([0, 0.5, 2])
    for prediction, expected in zip(predictions, detector(frames[::2]), strict=True):
        assert_predictions_close(prediction, expected)
        assert prediction.image is None  # so it decodes its frame again
        np.testing.assert_allclose(prediction.draw(), expected.draw(), atol=1)


def test_closing_a_stream_stops_the_decoder_thread(detector, video):
    threads = set(threading.enumerate())
    stream = detector.stream(video, batch_size=1)
    assert next(stream).image.shape == (96, 128, 3)
    stream.close()
    assert set(threading.enumerate()) <= threads


def test_directory_gives_predictions_with_paths(detector, shapes, tmp_path):
    paths = sorted(map(str, (shapes / 'val').glob('*.jpg')))
    assert [prediction.path for prediction in detector(shapes / 'val')] == paths
    with pytest.raises(UserError, match='no images or videos'):
        detector(tmp_path)


def test_prediction_is_saved_displayed_and_converted(detector, shapes, tmp_path):
    path = shutil.copy(shapes / 'val/0000.jpg', tmp_path)
    prediction, empty = pickle.loads(pickle.dumps(detector(path))), detector(path, min_score=1)
    visualization = np.asarray(Image.open(prediction.save(tmp_path / 'new/drawn.png')))
    np.testing.assert_array_equal(visualization, detector(cv2.imread(path)).draw())
    assert (visualization != np.asarray(empty.draw())).any()
    assert Image.open(io.BytesIO(prediction._repr_jpeg_())).size == visualization.shape[1::-1]
    for output, message in [(path, 'is the input image'), (tmp_path / 'drawn', 'image suffix')]:
        with pytest.raises(UserError, match=message):
            prediction.save(output)
    converted = prediction.to_supervision()
    np.testing.assert_array_equal(converted.xyxy, prediction.boxes)
    assert list(converted['class_name']) == prediction.names and len(empty.to_supervision()) == 0


def test_images_of_an_iterator_are_not_retained(detector):
    (prediction,) = detector(iter([np.zeros((32, 32), np.uint8)]))
    assert prediction._repr_jpeg_() is None
    with pytest.raises(UserError, match='released'):
        prediction.draw()


def test_thresholds_apply_per_class_unless_min_score_is_given(detector, shapes, monkeypatch):
    image = shapes / 'val/0000.jpg'
    unfiltered = detector(image, 0)
    top_name = unfiltered.names[0]
    thresholds = {name: float(name == top_name) for name in CLASSES}
    monkeypatch.setattr(detector.detector, 'score_thresholds', thresholds)
    assert detector(image).names == [name for name in unfiltered.names if name != top_name] != []
    assert detector(image, 0).names == unfiltered.names


def test_oversized_image_warns_unless_tile_is_given(detector):
    image = np.zeros((600, 800, 3), np.uint8)
    with pytest.warns(UserWarning, match='800 x 600.*tile') as warning_records:
        detector([image, image])
    assert [warning.filename for warning in warning_records] == [__file__]
    with warnings.catch_warnings(action='error', category=UserWarning):
        mmssod.load(detector.checkpoint, tile=False)(image)
        tiled = mmssod.load(detector.checkpoint, tile=400)(image, 0)
    assert len(tiled) > 20  # the detector's limit per image


def test_run_that_was_trained_on_tiles_predicts_on_tiles(shapes, tmp_path):
    run = make_run('plain', shapes, tmp_path, data__tiling=dict(size=64))
    image = np.random.default_rng(0).integers(256, size=(100, 150, 3), dtype=np.uint8)
    assert len(mmssod.load(run)(image, 0)) > 20 >= len(mmssod.load(run, tile=False)(image, 0))


def test_loading_and_predicting_leave_the_random_generator_unchanged(detector, shapes):
    state = torch.get_rng_state()
    mmssod.load(detector.checkpoint)(shapes / 'val/0000.jpg')
    assert torch.equal(torch.get_rng_state(), state)
