import json

import pytest

from mmssod.data.formats import read_labeled
from mmssod.errors import UserError
from tests.annotation_files import format_problems, summarize_images, write_file, write_images

EXPECTED = ((80, 40), [('cat', 8, 10, 48, 20)])
RECTANGLE = dict(x=10, y=25, width=50, height=25, rotation=0)


def make_result(result_type='rectanglelabels', label='cat', **value):
    value = (value or RECTANGLE) | ({result_type: [label]} if label else {})
    size = dict(original_width=80, original_height=40)
    return dict(id='r1', type=result_type, from_name='label', value=value, **size)


def make_task(results, image='/data/upload/3/1a2b3c4d-a.jpg', **fields):
    annotations = [dict(result=results, was_cancelled=False)]
    return dict(id=1, annotations=annotations, data=dict(image=image)) | fields


def read_tasks(directory, *tasks):
    write_file(directory / 'project-1.json', json.dumps(tasks))
    return read_labeled(directory)


@pytest.fixture
def source(tmp_path):
    write_images(tmp_path / 'images', {'a': EXPECTED})
    return tmp_path


@pytest.mark.parametrize(
    'results',
    [
        [make_result()],
        # 10 x 40 pixels, rotated clockwise about its top-left corner at (48, 10).
        [make_result(x=60, y=25, width=12.5, height=100, rotation=90)],
        [make_result('polygonlabels', points=[[10, 25], [60, 30], [20, 50]])],
        [make_result('ellipselabels', x=35, y=37.5, radiusX=6.25, radiusY=50, rotation=270)],
        [make_result('rectangle', None), make_result('labels')],
    ],
)
def test_regions_become_bounding_boxes(results, source):
    result = read_tasks(source, make_task(results))
    assert (summarize_images(result), result.problems) == ({'a': EXPECTED}, [])


@pytest.mark.parametrize(
    'image', ['/data/local-files/?d=set%2Fa.jpg', 's3://bucket/a.jpg', 'https://h/a.jpg?sig=1']
)
def test_image_urls_resolve_to_local_files(image, source):
    assert summarize_images(read_tasks(source, make_task([make_result()], image))) == {
        'a': EXPECTED
    }


def test_reader_accepts_json_min(source):
    task = dict(image='/data/upload/a.jpg', label=[RECTANGLE | dict(rectanglelabels=['cat'])])
    assert summarize_images(read_tasks(source, task)) == {'a': EXPECTED}


def test_predictions_and_cancelled_annotations_are_not_labels(source):
    write_images(source / 'images')
    predictions = [dict(result=[make_result(label='dog')])]
    result = read_tasks(
        source,
        make_task([make_result()], predictions=predictions),
        make_task([], 'empty.jpg', predictions=predictions),
        make_task([], 'b.v2.jpg', annotations=[dict(was_cancelled=True)], predictions=predictions),
    )
    assert summarize_images(result) == {'a': EXPECTED, 'empty': ((64, 64), [])}
    assert 'cancelled annotations: b.v2.jpg' in format_problems(result)


def test_latest_annotation_is_used(source):
    annotations = [
        dict(result=[make_result()], updated_at='2026-02-01'),
        dict(result=[make_result(label='dog')], updated_at='2026-01-01'),
    ]
    result = read_tasks(source, make_task([], annotations=annotations))
    assert summarize_images(result) == {'a': EXPECTED}
    assert 'more than once' in format_problems(result)


def test_invalid_task_is_named(source):
    with pytest.raises(UserError, match=r"index 0.*'x'"):
        read_tasks(source, make_task([make_result(y=1, width=1, height=1)]))


def test_null_coordinate_drops_the_box(source):
    result = read_tasks(source, make_task([make_result(), make_result(**RECTANGLE | dict(x=None))]))
    assert (summarize_images(result), result.dropped) == ({'a': EXPECTED}, 1)
