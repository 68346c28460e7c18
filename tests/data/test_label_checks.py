import json

import numpy as np
from PIL import Image

from mmssod.apis.check import check_data


def check_labels(root, boxes_by_name):
    """Return `check`'s messages by file name, for (category id, x, y, width, height) boxes."""
    images, annotations = [], []
    for index, (name, boxes) in enumerate(boxes_by_name.items()):
        width, height = Image.open(root / name).size
        images.append(dict(id=index, file_name=name, width=width, height=height))
        annotations += [dict(image_id=index, category_id=box[0], bbox=box[1:]) for box in boxes]
    categories = [dict(id=1, name='cat'), dict(id=2, name='dog')]
    content = dict(images=images, annotations=annotations, categories=categories)
    (root / 'labels.json').write_text(json.dumps(content))
    problems = check_data([str(root / 'labels.json')])['problems']
    return sorted((item['file'].rpartition('/')[2], item['message']) for item in problems)


def make_image(seed):
    pixels = np.random.default_rng(seed).integers(0, 200, (12, 12, 3), np.uint8)
    return Image.fromarray(pixels).resize((640, 640), Image.Resampling.BICUBIC)


def test_check_reports_duplicate_doubly_classified_and_degenerate_boxes(tmp_path):
    for seed, name in enumerate('abc'):
        make_image(seed).save(tmp_path / f'{name}.jpg')
    box = (10, 10, 100, 100)
    labels = {
        'a.jpg': [(1, *box), (1, 200, 200, 1, 30), (1, 11, 10, 100, 101)],
        'b.jpg': [(1, *box), (2, *box)],
        'c.jpg': [(1, *box), (2, 30, 10, 100, 100), (1, 200, 200, 2, 2)],
    }
    assert check_labels(tmp_path, labels) == [
        ('a.jpg', "the 'cat' box (10, 10, 110, 110) has a duplicate"),
        ('a.jpg', "the 'cat' box (200, 200, 201, 230) is at most 1 pixel wide or high"),
        ('b.jpg', "the 'cat' box (10, 10, 110, 110) is also labeled 'dog'"),
    ]


def test_check_reports_copies_only_if_their_labels_differ(tmp_path):
    image = make_image(0)
    for name in ('a.jpg', 'empty.jpg'):
        image.save(tmp_path / name)
    for name in ('consistent.png', 'relabeled.png'):
        image.resize((320, 320)).save(tmp_path / name)
    image.paste('white', (300, 300, 308, 308))  # the same scene with one more small object
    image.save(tmp_path / 'later.jpg')
    labels = {
        'a.jpg': [(1, 20, 20, 100, 100)],
        'consistent.png': [(1, 11, 10, 50, 50)],
        'relabeled.png': [(2, 10, 10, 50, 50)],
        'empty.jpg': [],
        'later.jpg': [(1, 20, 20, 100, 100), (1, 300, 300, 8, 8)],
    }
    message = 'is the same image as a.jpg, but is labeled differently'
    assert check_labels(tmp_path, labels) == [('empty.jpg', message), ('relabeled.png', message)]
