"""Several models' detections on the same images, side by side."""

from collections.abc import Sequence

from PIL import Image
from tqdm import tqdm

from mmssod.analysis.detector import AnalysisDetector, select_evenly_spaced
from mmssod.data.formats import read_unlabeled
from mmssod.data.image_set import ImageSet
from mmssod.data.images import read_image
from mmssod.utils.validation import validate_number
from mmssod.visualization.drawing import (
    draw_boxes,
    draw_detections,
    get_class_color,
    make_image_grid,
)

LONG_SIDE = 480
MAX_ROWS = 100  # A taller grid would exceed JPEG's limit of 65,500 pixels.
MAX_TITLE_LENGTH = 45


def _draw_annotations(images: ImageSet, index: int) -> Image.Image:
    image, rows = read_image(images.paths[index]), images.get_rows(index)
    names = [images.classes[label] for label in images.labels[rows]]
    colors = list(map(get_class_color, images.labels[rows]))
    return draw_boxes(image, images.boxes[rows], names, colors, LONG_SIDE, images.sizes[index])


def _draw_predictions(
    detector: AnalysisDetector, paths: Sequence[str], min_score: float
) -> list[Image.Image]:
    results = detector.detect_files(paths, batch_size=1)
    visualizations = []
    for path, (_, _, boxes) in zip(tqdm(paths, 'Detecting', leave=False, disable=None), results):
        image = read_image(path)
        visualizations.append(draw_detections(image, boxes, detector.classes, min_score, LONG_SIDE))
    return visualizations


def make_comparison_grid(
    detectors: Sequence[AnalysisDetector],
    images: str | None = None,
    count: int = 6,
    min_score: float = 0.3,
) -> Image.Image:
    """Draw a grid with `count` rows and a column for each detector.

    Without `images`, it shows the first detector's validation images and their annotations.
    """
    validate_number('--count', count, 1, MAX_ROWS)
    image_set = read_unlabeled(images) if images else detectors[0].val
    indices = select_evenly_spaced(len(image_set), count)
    titles, columns = [], []
    if not images:
        titles.append('Annotations')
        columns.append([_draw_annotations(image_set, index) for index in indices])
    for detector in detectors:
        titles.append(f'{str(detector.checkpoint)[-MAX_TITLE_LENGTH:]} ({detector.role})')
        columns.append(
            _draw_predictions(detector, [image_set.paths[i] for i in indices], min_score)
        )
    return make_image_grid(list(zip(*columns)), titles)
