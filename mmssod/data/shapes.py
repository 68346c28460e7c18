"""Synthetic dataset of colored shapes on cluttered backgrounds, for the demo and the tests."""

import json
from pathlib import Path

import cv2
import numpy as np

CLASSES = ('disc', 'square', 'triangle')
IMAGE_SIZES = ((128, 96), (96, 128), (128, 112))
_ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)
UNIT_POLYGONS = (
    np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1),
    np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]),
    np.array([[0, -1], [1, 1], [-1, 1]]),
)


def render_image(rng: np.random.Generator) -> tuple[np.ndarray, list[tuple[int, list[int]]]]:
    """Return a random (H, W, 3) uint8 image and a (label, [x, y, w, h]) pair per shape."""
    width, height = IMAGE_SIZES[rng.integers(len(IMAGE_SIZES))]
    background = rng.integers(0, 110, (4, 4, 3), dtype=np.uint8)
    image = cv2.resize(background, (width, height), interpolation=cv2.INTER_CUBIC)
    for _ in range(4):
        start, end = rng.integers(0, (width, height), (2, 2)).tolist()
        cv2.line(image, start, end, rng.integers(60, 256, 3).tolist())
    shapes, occupancy_mask = [], np.zeros((height, width), bool)
    for _ in range(rng.integers(2, 6)):
        label = int(rng.integers(len(CLASSES)))
        half_size = rng.uniform(10, 20) * rng.uniform(0.85, 1.15, 2)
        center = rng.uniform(half_size, np.array([width, height]) - half_size - 1)
        polygon = (center + UNIT_POLYGONS[label] * half_size).round().astype(np.int32)
        x, y, w, h = cv2.boundingRect(polygon)
        if not occupancy_mask[y : y + h, x : x + w].any():
            occupancy_mask[y : y + h, x : x + w] = True
            cv2.fillPoly(image, [polygon], rng.integers(110, 256, 3).tolist())
            shapes.append((label, [x, y, w, h]))
    return (image + rng.normal(0, 6, image.shape)).clip(0, 255).astype(np.uint8), shapes


def generate_shapes_dataset(
    root: Path, labeled: int, unlabeled: int, val: int, seed: int = 0
) -> None:
    """Write the `labeled`, `unlabeled` and `val` image directories and their COCO files.

    Args:
        root: Output directory.
        labeled: Number of images annotated in `labeled.json`.
        unlabeled: Number of images without annotations.
        val: Number of images annotated in `val.json`.
        seed: Random seed.
    """
    for split_index, (split, count) in enumerate(
        dict(labeled=labeled, unlabeled=unlabeled, val=val).items()
    ):
        rng = np.random.default_rng([seed, split_index])
        (root / split).mkdir(parents=True, exist_ok=True)
        images, annotations = [], []  # type: ignore[var-annotated]
        for index in range(count):
            image, shapes = render_image(rng)
            name, (height, width) = f'{index:04}.jpg', image.shape[:2]
            (root / split / name).write_bytes(cv2.imencode('.jpg', image)[1].tobytes())
            images.append(dict(id=index + 1, file_name=name, width=width, height=height))
            for label, box in shapes:
                ids = dict(id=len(annotations) + 1, image_id=index + 1, category_id=label + 1)
                annotations.append(dict(ids, bbox=box, area=box[2] * box[3], iscrowd=0))
        if split != 'unlabeled':
            categories = [dict(id=label + 1, name=name) for label, name in enumerate(CLASSES)]
            coco_dataset = dict(images=images, annotations=annotations, categories=categories)
            (root / f'{split}.json').write_text(json.dumps(coco_dataset))
