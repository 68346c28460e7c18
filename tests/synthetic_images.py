"""Generated photo-like images and their COCO files, for tests of duplicates and hold-outs."""

import json
import zlib

import numpy as np
from PIL import Image

SIZE = (96, 72)


def make_scene(name, size=SIZE):
    """Return a smooth random image that is determined by `name`."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    pixels = random.randint(0, 255, (size[1] // 6, size[0] // 6, 3), np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def write_distinct_images(directory, count):
    """Write distinct images, named 000000.jpg and so on."""
    return [
        save_image(make_scene(f'{directory.name}/{index}'), directory / f'{index:06}.jpg')
        for index in range(count)
    ]


def write_clip(directory, name, frame_count, shift=5):
    """Write the frames of a camera that pans by `shift` pixels per frame."""
    width, height = SIZE
    scene = make_scene(f'{directory.name}/{name}', (width + shift * frame_count, height))
    return [
        save_image(
            scene.crop((shift * index, 0, shift * index + width, height)),
            directory / f'{name}{index}.jpg',
        )
        for index in range(frame_count)
    ]


def write_annotations(file, paths, name='cat', box=(4, 4, 20, 20)):
    """Write a COCO file with one box per image, and return it as a `data.labeled` entry."""
    images, annotations = [], []
    for index, path in enumerate(paths):
        with Image.open(path) as image:
            size = dict(width=image.width, height=image.height)
        images.append(dict(id=index, file_name=str(path.relative_to(file.parent)), **size))
        annotations.append(dict(id=index, image_id=index, category_id=1, bbox=box))
    categories = [dict(id=1, name=name)]
    file.write_text(json.dumps(dict(images=images, annotations=annotations, categories=categories)))
    return dict(path=str(file))
