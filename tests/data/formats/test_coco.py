import json
import math

import numpy as np
import pytest
from pycocotools import mask
from pycocotools.coco import COCO

from mmssod.data.formats import read_labeled
from mmssod.errors import UserError
from tests.annotation_files import (
    TRUTH,
    format_problems,
    make_coco_dict,
    summarize_images,
    write_file,
    write_images,
)


@pytest.fixture
def read_content(tmp_path):
    write_images(tmp_path / 'images')
    return lambda content: read_labeled(write_file(tmp_path / 'labels.json', content))


@pytest.mark.parametrize(
    'name',
    [
        'images\\{}.jpg',
        'C:\\old\\set\\{}.jpg',
        '/data/upload/3/{}.jpg',
        './IMAGES/{}.JPG',
        '../../{}.png',
        '{}',
        '/data/local-files/?d=my%20set%2F{}.jpg',
    ],
)
def test_stale_image_paths_are_resolved(name, read_content):
    result = read_content(make_coco_dict(name=name))
    assert (summarize_images(result), result.problems) == (TRUTH, [])


def test_images_inside_source_take_precedence_over_sibling_directory(tmp_path):
    write_images(tmp_path / 'images', {stem: ((9, 9), []) for stem in TRUTH})
    write_images(tmp_path / 'export/shots')
    assert (
        summarize_images(
            read_labeled(write_file(tmp_path / 'export/labels.json', make_coco_dict()))
        )
        == TRUTH
    )


def test_ambiguous_image_names_are_rejected(tmp_path):
    write_images(tmp_path / 'monday'), write_images(tmp_path / 'tuesday')
    path = write_file(tmp_path / 'labels.json', make_coco_dict())
    with pytest.raises(UserError, match=r'monday.*tuesday.*--images'):
        read_labeled(path)
    content = make_coco_dict()
    content['images'][0]['file_name'], content['images'][1]['file_name'] = 'x/a.jpg', 'y/a.jpg'
    with pytest.raises(UserError, match='there is only'):
        read_labeled(write_file(path, content), tmp_path / 'monday')


@pytest.mark.parametrize(
    ('listed', 'used'),
    [
        (str, int),
        (int, float),
        ('id-{}'.format,) * 2,
        (lambda id: id - 1,) * 2,
        (lambda id: id + 2**70,) * 2,
    ],
)
def test_ids_match_across_types(listed, used, read_content):
    content = make_coco_dict()
    for entry in content['images'] + content['categories']:
        entry['id'] = listed(entry['id'])
    for entry in content['annotations']:
        entry.update(image_id=used(entry['image_id']), category_id=used(entry['category_id']))
    result = read_content(content)
    assert summarize_images(result) == TRUTH
    assert len(set(result.images.ids)) == 3


@pytest.mark.parametrize(
    'size', [dict(width=0, height=0), dict(width=None), dict(width='', height='')]
)
def test_missing_sizes_are_read_from_images(size, read_content):
    content = make_coco_dict()
    for image in content['images']:
        image.update(size)
    assert summarize_images(read_content(content)) == TRUTH


def test_reader_accepts_bom_crlf_nan_and_numeric_strings(read_content):
    content = make_coco_dict()
    content['annotations'][0].update(area=math.nan, bbox=['10', '5', '20.0', '20'])
    text = '\ufeff\n' + json.dumps(content, indent=2, sort_keys=True).replace('\n', '\r\n')
    assert summarize_images(read_content(text)) == TRUTH


def test_categories_are_sorted_merged_and_filtered(read_content):
    content = make_coco_dict()
    content['categories'] = [
        dict(id=10, name='unused', supercategory='unused'),
        dict(id=2, name='dog', supercategory='pets'),
        dict(id=1, name='cat', supercategory='pets'),
        dict(id=3, name='cat'),
        dict(id=0, name='pets', supercategory='none'),
        dict(id=4, name='background'),
    ]
    content['annotations'][0]['category_id'] = 3
    result = read_content(content)
    assert (result.images.classes, summarize_images(result)) == (('cat', 'dog', 'unused'), TRUTH)


def test_reader_parses_flags_areas_and_segmentations(read_content):
    content = make_coco_dict()
    first, second, third = content['annotations']
    pixels = np.zeros((40, 80), np.uint8, order='F')
    pixels[10:40, 40:60] = 1
    run_lengths = dict(size=[40, 80], counts=mask.encode(pixels)['counts'].decode())
    first.update(bbox=[], segmentation=[[10, 5, 20, 9, 12, 20], [30, 25, 28, 22, 29, 20]], area=77)
    second.update(bbox=None, segmentation=run_lengths, iscrowd='1')
    third.update(iscrowd='0', attributes=dict(difficult=True))
    result = read_content(content)
    assert summarize_images(result) == TRUTH
    assert result.images.areas.tolist() == [77, 600, 800]
    assert result.images.crowd.tolist() == [False, True, False]
    assert result.images.difficult.tolist() == [False, False, True]


def test_invalid_boxes_are_dropped_or_clipped(read_content):
    content = make_coco_dict()
    content['annotations'][1]['bbox'] = [40, 10, 20, 300]
    for box in ([5, 5, 0, 9], [-5, 5, -2, 3], [90, 0, 5, 5], [1, 1, math.nan, 4], None):
        content['annotations'].append(dict(image_id=1, category_id=1, bbox=box))
    content['annotations'].append(dict(image_id=99, category_id=1, bbox=[1, 1, 5, 5]))
    result = read_content(content)
    assert (summarize_images(result), result.dropped) == (TRUTH, 5)
    assert all(message in format_problems(result) for message in ('5 boxes', 'clipped', 'ids 99'))


def test_duplicate_image_entries_are_merged(read_content):
    content = make_coco_dict()
    content['images'].append(dict(content['images'][0], id=7))
    content['annotations'][1]['image_id'] = 7
    result = read_content(content)
    assert (len(result.images), summarize_images(result)) == (3, TRUTH)


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (lambda content: content['images'][1].update(id=1), 'image id 1 to both'),
        (lambda content: content['categories'][1].update(id=1), 'category id 1 to both'),
        (lambda content: content['categories'].pop(), 'category id 2'),
        (lambda content: content['categories'][0].update(name=' '), 'empty name'),
        (lambda content: content.pop('annotations'), "no 'annotations'"),
        (lambda content: content['annotations'][0].pop('image_id'), 'image_id'),
        (lambda content: content['annotations'][0].update(bbox=[1, 2, 3]), r'\[x, y, width'),
        (
            lambda content: [
                annotation.update(bbox=[0.1] * 4) for annotation in content['annotations']
            ],
            'normalized',
        ),
    ],
)
def test_reader_rejects_invalid_entries(change, message, read_content):
    content = make_coco_dict()
    change(content)
    with pytest.raises(UserError, match=message):
        read_content(content)


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        (json.dumps(make_coco_dict())[:-40], 'truncated'),
        (json.dumps(make_coco_dict()).encode('utf-16'), 'UTF-8'),
        ('', 'no .images'),
        ('[{"data": 1}]', 'no .images'),
    ],
    ids=['truncated', 'utf-16', 'empty', 'list'],
)
def test_reader_rejects_malformed_json(text, message, read_content):
    with pytest.raises(UserError, match=message):
        read_content(text)


def test_real_coco_agrees_with_pycocotools(shared_data):
    path = shared_data / 'coco-tiny/annotations/instances_val2017.json'
    images, reference = read_labeled(path).images, COCO(path)
    assert len(images.classes) == 80
    assert images.ids.tolist() == list(reference.imgs)
    entries = [entry for id in reference.imgs for entry in reference.imgToAnns[id]]
    boxes = np.array([entry['bbox'] for entry in entries])
    boxes[:, 2:] += boxes[:, :2]
    np.testing.assert_allclose(images.boxes, boxes, atol=0.02)
    assert images.areas.tolist() == [entry['area'] for entry in entries]
    assert images.crowd.tolist() == [entry['iscrowd'] for entry in entries]


def test_cvat_rotation_applies_to_rectangles_only(read_content):
    content = make_coco_dict()
    first, second, _ = content['annotations']
    first.update(bbox=[15, 0, 10, 30], segmentation=[], attributes=dict(rotation=90.0))
    second.update(segmentation=[[40, 10, 60, 10, 60, 40]], attributes=dict(rotation=90.0))
    assert read_content(content).images.boxes[:2].round(6).tolist() == [
        [5, 10, 35, 20],
        [40, 10, 60, 40],
    ]


def test_cvat_masks_are_not_crowds(read_content):
    content = make_coco_dict()
    first, second, third = content['annotations']
    run_lengths = dict(size=[40, 80], counts=[0, 3200])
    first.update(iscrowd=1, segmentation=run_lengths, attributes=dict(occluded=False))
    second.update(iscrowd=1, segmentation=run_lengths)
    third.update(iscrowd=1, segmentation=[], attributes=dict(occluded=False))
    assert read_content(content).images.crowd.tolist() == [False, True, True]


def test_reversed_duplicate_and_nan_boxes_are_corrected(read_content):
    content = make_coco_dict()
    content['categories'].append(dict(id=0, name='_background_'))
    content['annotations'][0]['bbox'] = [30, 25, -20, -20]
    content['annotations'].append(content['annotations'][1])
    content['annotations'].append(dict(image_id=3, category_id=math.nan, bbox=[math.nan] * 4))
    result = read_content(content)
    assert (summarize_images(result), result.dropped, result.images.classes) == (
        TRUTH,
        1,
        ('cat', 'dog'),
    )
    assert all(text in format_problems(result) for text in ('reversed', 'duplicates', 'no area'))


@pytest.mark.parametrize('name', ['\u00e9 x/\u00e9 1.jpg', '%C3%A9%20x/%C3%A9%201.jpg'])
def test_names_match_across_normalization_and_percent_encoding(name, tmp_path):
    truth = {'e\u0301 1': TRUTH['a']}
    write_images(tmp_path / 'e\u0301 x', truth)
    result = read_labeled(write_file(tmp_path / 'labels.json', make_coco_dict(truth, name)))
    assert (summarize_images(result), result.problems) == (truth, [])
