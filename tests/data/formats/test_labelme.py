import pytest

from mmssod.data.formats import read_labeled
from mmssod.errors import UserError
from tests.annotation_files import (
    TRUTH,
    format_problems,
    summarize_images,
    write_file,
    write_images,
)


def make_shape(shape_type, points, label='cat', **fields):
    return dict(label=label, points=points, shape_type=shape_type, flags={}, **fields)


def write_label_file(directory, stem, shapes, size=(80, 40)):
    document = dict(version='5.5.0', flags={}, shapes=shapes, imagePath=f'..\\images\\{stem}.jpg')
    document.update(imageData=None, imageHeight=size[1], imageWidth=size[0])
    return write_file(directory / f'{stem}.json', document)


@pytest.mark.parametrize('label_directory', ['images', 'json'])
def test_read_directory(label_directory, tmp_path):
    write_images(tmp_path / 'images')
    for stem, (size, boxes) in TRUTH.items():
        shapes = [make_shape('rectangle', [box[:2], box[2:]], label) for label, *box in boxes]
        write_label_file(tmp_path / label_directory, stem, shapes, size)
    result = read_labeled(tmp_path)
    assert (summarize_images(result), result.problems) == (TRUTH, [])


@pytest.mark.parametrize(
    'shapes',
    [
        [make_shape('rectangle', [[30, 5], [10, 25]])],
        [make_shape('circle', [[20, 15], [26, 23]])],
        [make_shape(None, [[10, 25], [20, 5], [30, 9]])],
        [make_shape('mask', [[10, 5], [30, 25]], mask='AAAA')],
        [
            make_shape('polygon', [[10, 5], [12, 9], [11, 20]], group_id=1),
            make_shape('polygon', [[30, 25], [28, 9], [27, 20]], group_id=1),
        ],
    ],
)
def test_shapes_become_bounding_boxes(shapes, tmp_path):
    result = read_labeled(write_label_file(write_images(tmp_path), 'a', shapes))
    assert summarize_images(result) == {'a': ((80, 40), [('cat', 10, 5, 30, 25)])}


def test_non_object_shapes_are_skipped_and_reported(tmp_path):
    shapes = [
        make_shape('point', [[3, 3]]),
        make_shape('rectangle', [[1, 1], [9, 9]], '__ignore__'),
    ]
    result = read_labeled(write_label_file(write_images(tmp_path), 'a', shapes))
    assert summarize_images(result) == {'a': ((80, 40), [])}
    assert "'point' skipped" in format_problems(result) and '__ignore__' in format_problems(result)


def test_truncated_file_is_an_error(tmp_path):
    write_label_file(write_images(tmp_path), 'a', [])
    write_file(tmp_path / 'empty.json', '{"version": ')
    with pytest.raises(UserError, match=r'empty\.json is not valid labelme JSON'):
        read_labeled(tmp_path)


@pytest.mark.parametrize('flag', ['iscrowd', 'is_crowd'])
def test_crowd_flag_is_read(flag, tmp_path):
    write_images(tmp_path / 'images')
    stem, (size, _) = next(iter(TRUTH.items()))
    shapes = [make_shape('rectangle', [[1, 1], [side, side]]) for side in (9, 19)]
    shapes[0]['flags'] = {flag: True}
    write_label_file(tmp_path / 'images', stem, shapes, size)
    assert read_labeled(tmp_path).images.crowd.tolist() == [True, False]
