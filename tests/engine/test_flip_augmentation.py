import numpy as np
import pytest
from PIL import Image

from mmssod.engine.detector import Detector
from mmssod.engine.flip_augmentation import FlipAugmentation
from mmssod.engine.inference import detect_files
from tests.runs import make_run


@pytest.mark.parametrize('kind', ['plain', 'sigmas'])
def test_detections_of_mirror_image_are_mirrored(kind, shapes, tmp_path):
    model = Detector(make_run(kind, shapes, tmp_path / 'run')).model
    # The width is no multiple of the padding divisor, and the image is not resized.
    pixels = np.random.RandomState(0).randint(0, 256, (64, 100, 3), np.uint8)
    paths = [str(tmp_path / name) for name in ('original.png', 'mirrored.png')]
    for path, image in zip(paths, (pixels, pixels[:, ::-1])):
        Image.fromarray(image).save(path)
    unaugmented, _, original, mirrored = (
        result.detections['teacher']
        for source in (model, FlipAugmentation(model))
        for result in detect_files(source, paths, (100, 64), ['teacher'])
    )
    assert len(original) > len(unaugmented) and unaugmented.scores.max() in original.scores
    expected = mirrored.boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [100, 0, 100, 0]
    np.testing.assert_allclose(original.boxes, expected, atol=1e-2)
    np.testing.assert_array_equal(original.labels, mirrored.labels)
    if kind == 'sigmas':
        np.testing.assert_allclose(original.sigmas, mirrored.sigmas[:, [2, 1, 0, 3]], atol=1e-4)
