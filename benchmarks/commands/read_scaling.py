"""Measure the time and peak memory of reading large synthetic datasets.

    python -m benchmarks read-scaling [--labeled 100000] [--unlabeled 120000 1200000]

Each measurement runs in a new process, immediately after the files are written. Linux only.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks import REPOSITORY_ROOT

WIDTH, HEIGHT, CLASSES = 640, 480, [f'class {index}' for index in range(80)]
MAX_HARD_LINKS = 50_000  # File systems limit the number of links to one file.
SCRIPT_TEMPLATE = """
import contextlib, io
from benchmarks.profiling import Timer, read_memory_mb
{setup}
idle_memory_mb = read_memory_mb('VmHWM')
with Timer() as timer, contextlib.redirect_stdout(io.StringIO()):
    assert {expression}
print(f"{{timer.total_seconds:5.1f}} s {{read_memory_mb('VmHWM') - idle_memory_mb:5.0f}} MB")
"""


def profile_expression(title: str, setup: str, expression: str) -> None:
    """Print the time and peak memory of asserting `expression`, after the untimed `setup`."""
    script = SCRIPT_TEMPLATE.format(setup=setup, expression=expression)
    output = subprocess.check_output([sys.executable, '-c', script], text=True, cwd=REPOSITORY_ROOT)
    print(f'{title:<46}{output}', end='', flush=True)


def get_file_name(index: int) -> str:
    return f'{index:012}.jpg'


def make_boxes(image_index: int, box_count: int) -> list[tuple[int, ...]]:
    """Return deterministic `(label, x1, y1, x2, y2)` tuples."""
    lefts = [(image_index + 37 * box_index) % 300 for box_index in range(box_count)]
    return [(left % 80, left, left // 2, left + 120, left // 2 + 90) for left in lefts]


def write_images(directory: Path, image_count: int) -> None:
    directory.mkdir(parents=True)
    jpeg = io.BytesIO()
    Image.new('RGB', (WIDTH, HEIGHT)).save(jpeg, 'JPEG')
    for index in range(image_count):
        if index % MAX_HARD_LINKS == 0:
            link_target = directory / get_file_name(index)
            link_target.write_bytes(jpeg.getvalue())
        else:
            os.link(link_target, f'{directory}/{get_file_name(index)}')


def write_coco(path: Path, image_count: int, boxes_per_image: int) -> None:
    """Write an annotation file with all the fields of the official COCO files."""
    with path.open('w') as file:
        file.write('{"images": [')
        for index in range(image_count):
            name = get_file_name(index)
            image = dict(id=index, file_name=name, width=WIDTH, height=HEIGHT, license=1)
            image.update(date_captured='2013-11-14 17:02:52', coco_url=f'{"u" * 45}/{name}')
            file.write(', ' * bool(index) + json.dumps(dict(image, flickr_url='u' * 70)))
        file.write('], "annotations": [')
        for index in range(image_count):
            for box_index, (label, x1, y1, x2, y2) in enumerate(make_boxes(index, boxes_per_image)):
                annotation = dict(
                    id=index * boxes_per_image + box_index,
                    image_id=index,
                    category_id=label,
                    iscrowd=0,
                )
                annotation.update(bbox=[x1, y1, x2 - x1, y2 - y1], area=9000.5)
                annotation.update(segmentation=[[x1 + 0.25, y2 - 0.75] * 12])
                file.write(', ' * bool(index or box_index) + json.dumps(annotation))
        categories = [dict(id=label, name=name) for label, name in enumerate(CLASSES)]
        file.write(f'], "categories": {json.dumps(categories)}}}')


def write_labeled_datasets(root: Path, image_count: int, boxes_per_image: int) -> dict[str, Path]:
    write_images(root / 'images', image_count)
    write_coco(root / 'coco.json', image_count, boxes_per_image)
    (root / 'labels').mkdir()
    (root / 'Annotations').mkdir()
    (root / 'classes.txt').write_text('\n'.join(CLASSES))
    with (root / 'cvat.xml').open('w') as cvat:
        cvat.write('<annotations>\n')
        for index in range(image_count):
            name, voc, yolo = get_file_name(index), '', ''
            cvat.write(f'<image name="{name}" width="{WIDTH}" height="{HEIGHT}">\n')
            for label, x1, y1, x2, y2 in make_boxes(index, boxes_per_image):
                cvat.write(
                    f'  <box label="{CLASSES[label]}" occluded="0" xtl="{x1}" ytl="{y1}" '
                    f'xbr="{x2}" ybr="{y2}">\n  </box>\n'
                )
                voc += (
                    f'\t<object>\n\t\t<name>{CLASSES[label]}</name>\n\t\t<pose>Unspecified</pose>\n'
                    '\t\t<truncated>0</truncated>\n\t\t<difficult>0</difficult>\n\t\t<bndbox>\n'
                    f'\t\t\t<xmin>{x1}</xmin>\n\t\t\t<ymin>{y1}</ymin>\n\t\t\t<xmax>{x2}</xmax>\n'
                    f'\t\t\t<ymax>{y2}</ymax>\n\t\t</bndbox>\n\t</object>\n'
                )
                yolo += (
                    f'{label} {(x1 + x2) / 2 / WIDTH:.6f} {(y1 + y2) / 2 / HEIGHT:.6f} '
                    f'{(x2 - x1) / WIDTH:.6f} {(y2 - y1) / HEIGHT:.6f}\n'
                )
            cvat.write('</image>\n')
            (root / 'labels' / f'{name[:-4]}.txt').write_text(yolo)
            (root / 'Annotations' / f'{name[:-4]}.xml').write_text(
                f'<annotation>\n\t<filename>{name}</filename>\n\t<size>\n\t\t<width>{WIDTH}</width>'
                f'\n\t\t<height>{HEIGHT}</height>\n\t</size>\n{voc}</annotation>\n'
            )
        cvat.write('</annotations>\n')
    paths = dict(COCO='coco.json', VOC='Annotations', YOLO='labels', CVAT='cvat.xml')
    return {format_name: root / path for format_name, path in paths.items()}


def write_unlabeled_datasets(root: Path, image_count: int) -> dict[str, Path]:
    write_images(root / 'images', image_count)
    write_coco(root / 'coco.json', image_count, boxes_per_image=0)
    lines = (f'images/{get_file_name(index)}\n' for index in range(image_count))
    (root / 'list.txt').write_text(''.join(lines))
    return {'COCO': root / 'coco.json', 'list': root / 'list.txt', 'directory': root / 'images'}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--labeled', type=int, nargs='*', default=[100_000])
    parser.add_argument('--boxes', type=int, default=7, help='boxes per image; COCO has about 7')
    parser.add_argument('--unlabeled', type=int, nargs='*', default=[120_000, 1_200_000])


def run_benchmark(args: argparse.Namespace) -> None:
    for image_count in args.labeled:
        with tempfile.TemporaryDirectory() as root:
            paths = write_labeled_datasets(Path(root), image_count, args.boxes)
            for format_name, path in paths.items():
                profile_expression(
                    f'check, {image_count:,} images, {format_name}',
                    'from mmssod.cli import main',
                    f'main(["check", {str(path)!r}]) == 0',
                )
    for image_count in args.unlabeled:
        with tempfile.TemporaryDirectory() as root:
            for format_name, path in write_unlabeled_datasets(Path(root), image_count).items():
                profile_expression(
                    f'read_unlabeled, {image_count:,} entries, {format_name}',
                    'from mmssod.data.formats import read_unlabeled',
                    f'len(read_unlabeled({str(path)!r})) == {image_count}',
                )
