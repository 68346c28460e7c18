"""One small dataset, written in the layouts of annotation tools."""

import json

from PIL import Image

CLASSES = ['cat', 'dog']
# For each image its size, and its boxes as class, x1, y1, x2, y2.
TRUTH = {
    'a': ((80, 40), [('cat', 10, 5, 30, 25), ('dog', 40, 10, 60, 40)]),
    'b.v2': ((40, 80), [('dog', 0, 20, 20, 60)]),
    'empty': ((64, 64), []),
}
VAL_TRUTH = {'a': ((50, 50), [('cat', 5, 5, 45, 25)])}  # a validation part that shares a name


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        content = json.dumps(content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_images(directory, truth=TRUTH, suffix='.jpg'):
    directory.mkdir(parents=True, exist_ok=True)
    for stem, (size, _) in truth.items():
        Image.new('RGB', size, 'gray').save(directory / f'{stem}{suffix}')
    return directory


def make_coco_dict(truth=TRUTH, name='{}.jpg'):
    rows = list(enumerate(truth.items(), 1))
    return dict(
        images=[
            dict(id=id, file_name=name.format(stem), width=width, height=height)
            for id, (stem, ((width, height), _)) in rows
        ],
        annotations=[
            dict(id=1, image_id=id, category_id=CLASSES.index(label) + 1, bbox=[x, y, r - x, b - y])
            for id, (_, (_, boxes)) in rows
            for label, x, y, r, b in boxes
        ],
        categories=[dict(id=id, name=label) for id, label in enumerate(CLASSES, 1)],
    )


def write_voc_labels(directory, truth=TRUTH, name='{}.jpg'):
    for stem, ((width, height), boxes) in truth.items():
        objects = ''.join(
            f'<object><name>{label}</name><difficult>0</difficult><bndbox><xmin>{x}</xmin>'
            f'<ymin>{y}</ymin><xmax>{r}</xmax><ymax>{b}</ymax></bndbox></object>\n'
            for label, x, y, r, b in boxes
        )
        size = f'<size><width>{width}</width><height>{height}</height></size>'
        text = f'<annotation><filename>{name.format(stem)}</filename>{size}\n{objects}</annotation>'
        write_file(directory / f'{stem}.xml', text)
    return directory


def write_yolo_labels(directory, truth=TRUTH):
    for stem, ((w, h), boxes) in truth.items():
        rows = [
            (CLASSES.index(label), (x + r) / 2 / w, (y + b) / 2 / h, (r - x) / w, (b - y) / h)
            for label, x, y, r, b in boxes
        ]
        write_file(
            directory / f'{stem}.txt', ''.join(' '.join(map(str, row)) + '\n' for row in rows)
        )
    return directory


def make_cvat_image_elements(truth=TRUTH, attributes=''):
    return ''.join(
        f'<image name="{stem}.jpg" width="{width}" height="{height}" {attributes}>'
        + ''.join(
            f'<box label="{label}" xtl="{x}" ytl="{y}" xbr="{r}" ybr="{b}"/>'
            for label, x, y, r, b in boxes
        )
        + '</image>\n'
        for stem, ((width, height), boxes) in truth.items()
    )


def make_cvat_xml(body, meta=''):
    labels = ''.join(f'<label><name>{label}</name></label>' for label in CLASSES)
    meta = f'<meta><task><labels>{labels}</labels>{meta}</task></meta>'
    return f'<?xml version="1.0"?>\n<annotations>{meta}\n{body}</annotations>'


def summarize_images(result):
    """Return a `ParseResult` in the form of `TRUTH`."""
    images = result.images
    return {
        path.rpartition('/')[2].rpartition('.')[0].lower(): (
            tuple(images.sizes[index].tolist()),
            [
                (images.classes[label], *box.round(2).tolist())
                for label, box in zip(
                    images.labels[images.get_rows(index)], images.boxes[images.get_rows(index)]
                )
            ],
        )
        for index, path in enumerate(images.paths)
    }


def format_problems(result):
    return '\n'.join(map(str, result.problems))
