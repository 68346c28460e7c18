import errno
import json
import os
import resource
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree
from zipfile import ZipFile

import msgspec
import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO

from mmssod.data.detections import Detections
from mmssod.data.files import MANIFEST_NAME
from mmssod.data.formats import read_labeled, read_unlabeled
from mmssod.data.formats.writers import open_writer
from mmssod.errors import UserError, format_error
from tests.annotation_files import make_coco_dict, write_file

FORMATS = ['coco', 'yolo', 'voc']
NAMES = ['<a> & "b"', 'no']
DETECTIONS = Detections(
    np.zeros(3, int),
    np.array([[10, 5, 30.5, 25], [60, -3, 99, 20], [90, 0, 95, 9]], np.float32),
    np.array([0.9, 0.5, 0.4], np.float32),
    np.array([1, 0, 0]),
    np.full((3, 4), 0.25),
)
CLIPPED_BOXES = [[10, 5, 30.5, 25], [60, 0, 80, 20]]
FILES = {
    'a.jpg': DETECTIONS,
    'a.png': DETECTIONS[:1],
    'sub/a.jpg': DETECTIONS[1:],
    'é & b.v2.jpg': DETECTIONS[:0],
}


@pytest.fixture
def write_predictions(tmp_path):
    root = tmp_path / 'photos'
    (root / 'sub').mkdir(parents=True)
    for name in FILES:
        Image.new('RGB', (80, 40)).save(root / name)

    def write_predictions(format, output=tmp_path / 'out.json', callback=lambda: None):
        with open_writer(format, output, NAMES, root) as writer:
            for name, detections in FILES.items():
                writer.add(root / name, (80, 40), detections)
            callback()
        return output

    return write_predictions


@pytest.mark.parametrize('format', FORMATS)
def test_written_predictions_round_trip(format, write_predictions, tmp_path):
    result = read_labeled(write_predictions(format))
    images = result.images
    actual = {
        os.path.relpath(os.path.realpath(path), tmp_path / 'photos'): (
            images.boxes[images.get_rows(index)].round(2).tolist(),
            [images.classes[label] for label in images.labels[images.get_rows(index)]],
        )
        for index, path in enumerate(images.paths)
    }
    boxes, names = (
        [CLIPPED_BOXES, CLIPPED_BOXES[:1], CLIPPED_BOXES[1:], []],
        [NAMES[::-1], NAMES[1:], NAMES[:1], []],
    )
    assert actual == dict(zip(FILES, zip(boxes, names)))
    assert [item for item in result.problems if 'uncorrected predictions' not in item.message] == []


def test_pycocotools_reads_the_coco_file(write_predictions):
    dataset = COCO(write_predictions('coco'))
    assert [image['file_name'] for image in dataset.imgs.values()] == list(FILES)
    first = dataset.imgToAnns[1][0]
    assert (first['bbox'], first['score'], first['sigmas']) == ([10, 5, 20.5, 20], 0.9, [0.25] * 4)
    assert dataset.cats[first['category_id']]['name'] == 'no'


def test_standard_parsers_read_yolo_and_voc_output(write_predictions, tmp_path):
    directory = write_predictions('yolo', tmp_path / 'yolo')
    assert np.loadtxt(directory / 'labels/sub/a.txt').tolist() == [0, 0.875, 0.25, 0.25, 0.5]
    assert yaml.safe_load((directory / 'data.yaml').read_text())['names'] == dict(enumerate(NAMES))
    assert (directory / 'classes.txt').read_text().splitlines() == NAMES
    [element] = ElementTree.parse(write_predictions('voc') / 'Annotations/sub/a.xml').iter('object')
    assert element.findtext('name') == NAMES[0]
    assert [float(edge.text) for edge in element.find('bndbox')] == CLIPPED_BOXES[1]


@pytest.mark.parametrize('format', FORMATS)
def test_failed_write_preserves_previous_output(format, write_predictions, tmp_path):
    write_predictions(format), write_predictions(format)
    before = read_tree(tmp_path)
    with pytest.raises(ZeroDivisionError):
        write_predictions(format, callback=lambda: 1 / 0)
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize('format', FORMATS)
def test_user_files_are_not_replaced(format, write_predictions, tmp_path):
    corrected = write_predictions('yolo', tmp_path / 'yolo')
    (corrected / 'labels/a.txt').write_text('0 0.5 0.5 0.1 0.1\n')
    edited = write_predictions('coco', tmp_path / 'edited.json')
    edited.write_text(edited.read_text().replace('"iscrowd": 0', '"iscrowd": 1', 1))
    for output in (
        write_file(tmp_path / 'mine.json', make_coco_dict()),
        tmp_path / 'photos',
        corrected,
        edited,
    ):
        with pytest.raises(UserError, match='exists'):
            write_predictions(format, output)


def test_read_unlabeled_skips_predictions_directory(write_predictions, tmp_path):
    write_predictions('yolo', tmp_path / 'photos/labels')
    assert len(read_unlabeled(tmp_path / 'photos')) == len(FILES)


def test_coco_writer_memory_is_bounded(tmp_path):
    with open_writer('coco', tmp_path / 'out.json', NAMES, tmp_path) as writer:
        tracemalloc.start()
        for index in range(1500):
            writer.add(tmp_path / f'{index}.jpg', (80, 40), DETECTIONS)
        traced_bytes = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert traced_bytes < 150_000 < (tmp_path / 'out.json').stat().st_size / 3


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob('*')}


EDITS = {
    'modified': lambda label: label.write_text(label.read_text().replace('1', '0', 1)),
    'deleted': lambda label: label.unlink(),
    'renamed': lambda label: label.rename(label.with_stem('b')),
    'hidden_file': lambda label: label.with_name('.notes').write_text('notes'),
    'empty_directory': lambda label: label.with_name('batch').mkdir(),
    'moved_directory': lambda label: shutil.copytree(label.parent, label.parents[1] / 'round1'),
    'version_0_1_0': lambda label: (label.parents[1] / MANIFEST_NAME).write_text(''),
    'malformed_manifest': lambda label: (label.parents[1] / MANIFEST_NAME).write_text('[1'),
}


@pytest.mark.parametrize('edit', EDITS)
@pytest.mark.parametrize('format, label', [('yolo', 'labels/a.txt'), ('voc', 'Annotations/a.xml')])
def test_edited_output_is_preserved_regardless_of_mtime(
    format, label, edit, write_predictions, tmp_path
):
    output = write_predictions(format, tmp_path / 'out')
    EDITS[edit](output / label)
    os.utime(output / MANIFEST_NAME, (2**32, 2**32))  # as if `cp -r` had copied it last
    expected = read_tree(output)
    with pytest.raises(UserError, match='exists'):
        write_predictions(format, output)
    assert read_tree(output) == expected


def test_unmodified_copy_is_replaced_regardless_of_mtime(write_predictions, tmp_path):
    copy = shutil.copytree(
        write_predictions('yolo', tmp_path / 'out'), tmp_path / 'copy', symlinks=True
    )
    os.utime(copy / MANIFEST_NAME, (0, 0))
    write_predictions('voc', copy)
    assert (copy / 'Annotations').is_dir() and not (copy / 'labels').exists()


def test_coco_file_saved_as_one_line_is_preserved(write_predictions):
    output = write_predictions('coco')
    content = json.loads(output.read_text())
    content['images'][0]['file_name'] = '000000000139.jpg'  # contains the CRC of zero lines
    output.write_text(json.dumps(content))
    with pytest.raises(UserError, match='checksum'):
        write_predictions('coco')


@pytest.mark.parametrize('format', ['yolo', 'voc'])
@pytest.mark.parametrize('root', ['project', 'alias'])
def test_symlinks_resolve_after_project_is_moved(format, root, tmp_path):
    write_file(tmp_path / 'project/photos/sub/a.jpg', b'pixels')
    (tmp_path / 'alias').symlink_to('project')
    image_root = tmp_path / root / 'photos'
    with open_writer(format, tmp_path / root / 'out', NAMES, image_root) as writer:
        writer.add(image_root / 'sub/a.jpg', (80, 40), DETECTIONS)
    moved = (tmp_path / 'project').rename(tmp_path / 'moved')
    assert (moved / 'out/images/sub/a.jpg').resolve(strict=True) == moved / 'photos/sub/a.jpg'


def test_output_that_contains_the_inputs_is_preserved(write_predictions, tmp_path):
    output = write_predictions('yolo', tmp_path / 'out')
    expected = read_tree(output)
    with (
        pytest.raises(UserError, match='inside the output'),
        open_writer('yolo', output, NAMES, output / 'images') as writer,
    ):
        writer.add(output / 'images/a.jpg', (80, 40), DETECTIONS)
    assert read_tree(output) == expected


def test_every_txt_file_in_cvat_archive_is_a_listed_frame(write_predictions, tmp_path):
    """CVAT derives the frames' directory prefix from any `.txt` name in the archive."""
    output = write_predictions('yolo', tmp_path / 'out')
    with ZipFile(output / 'cvat.zip') as archive:
        config = dict(line.split(' = ') for line in archive.read('obj.data').decode().splitlines())
        listed = archive.read(config['train']).decode().splitlines()
        labels = {name: archive.read(name) for name in archive.namelist() if name.endswith('.txt')}
        assert archive.read(config['names']).decode().splitlines() == NAMES
    assert len(listed) == len(FILES)
    assert set(labels) == {str(Path(name).with_suffix('.txt')) for name in listed}
    assert labels == {name: (output / name).read_bytes() for name in labels}


def test_latin1_file_name_is_percent_encoded_in_strict_json(tmp_path):
    with open_writer('coco', tmp_path / 'out.json', NAMES, tmp_path) as writer:
        writer.add(tmp_path / os.fsdecode(b'caf\xe9.jpg'), (80, 40), DETECTIONS)
    [image] = msgspec.json.decode((tmp_path / 'out.json').read_bytes())['images']
    assert image['file_name'] == 'caf%E9.jpg'


@pytest.mark.parametrize('format', FORMATS)
def test_out_of_space_error_names_the_output(format, write_predictions, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError) as exception_info:
            write_predictions(format, tmp_path / 'out')
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert exception_info.value.errno == errno.EFBIG
    assert format_error(exception_info.value).startswith(f'Cannot write {tmp_path / "out"} (')
    assert os.listdir(tmp_path) == ['photos']


def test_latin1_file_names_round_trip_through_coco(tmp_path):
    paths = [str(tmp_path / os.fsdecode(name)) for name in (b'caf\xe9.jpg', b'caf\xe8.jpg')]
    with open_writer('coco', tmp_path / 'out.json', NAMES, tmp_path) as writer:
        for path in paths:
            Image.new('RGB', (80, 40)).save(path)
            writer.add(path, (80, 40), DETECTIONS)
    assert list(read_labeled(tmp_path / 'out.json').images.paths) == paths


@pytest.mark.parametrize('format', ['coco', 'yolo'])
def test_polygons_are_clipped_and_written_in_segmentation_form(format, tmp_path):
    polygons = np.empty(3, object)
    for row, points in enumerate([[10, 5, 30, 5, 10, 25], [60, -3, 99, 0, 80, 20], [90, 0] * 3]):
        polygons[row] = np.reshape(points, (3, 2))
    Image.new('RGB', (80, 40)).save(tmp_path / 'a.jpg')
    with open_writer(format, tmp_path / 'out', NAMES, tmp_path) as writer:
        writer.add(tmp_path / 'a.jpg', (80, 40), replace(DETECTIONS, polygons=polygons))
    if format == 'coco':
        coco = COCO(tmp_path / 'out')
        assert coco.anns[2]['segmentation'] == [[60, 0, 80, 0, 80, 20]]
        assert coco.anns[1]['area'] == 200
        assert coco.annToMask(coco.anns[1]).sum() == pytest.approx(200, abs=12)
    else:
        rows = np.loadtxt(tmp_path / 'out/labels/a.txt')
        assert rows[1].tolist() == [0, 0.75, 0, 1, 0, 1, 0.5]
        with ZipFile(tmp_path / 'out/cvat.zip') as archive:
            assert np.loadtxt(archive.open('labels/a.txt')).shape == (2, 5)


@pytest.mark.parametrize('format', FORMATS)
def test_video_frames_have_unique_names_indices_and_timestamps(format, tmp_path):
    pixels = np.full((40, 80, 3), (255, 0, 0), np.uint8)
    expected = [('a.mp4', 0, 0.0), ('a.mp4', 7, 0.28), ('a.mov', 7, 0.5)]
    with open_writer(format, output := tmp_path / 'out', NAMES, tmp_path) as writer:
        for video, index, timestamp in expected:
            frame = SimpleNamespace(index=index, timestamp=timestamp, image=pixels)
            writer.add(tmp_path / video, (80, 40), DETECTIONS, frame)
    if format == 'coco':
        entries = json.loads(output.read_text())['images']
        assert len({entry['file_name'] for entry in entries}) == 3
    else:
        entries = list(map(json.loads, (output / 'frames.jsonl').read_text().splitlines()))
        images = read_labeled(output).images
        assert (len(images), len(images.boxes)) == (3, 6)
        assert Image.open(output / f'images/{entries[1]["name"]}.jpg').getpixel((0, 0))[2] > 250
    assert [(item['video'], item['frame_index'], item['timestamp']) for item in entries] == expected
