import pytest

from mmssod.data.formats import read_labeled
from mmssod.errors import UserError
from tests.annotation_files import (
    format_problems,
    make_cvat_xml,
    summarize_images,
    write_file,
    write_images,
)


def read_shapes(shapes, directory):
    body = f'<image name="a.jpg" width="80" height="40">{shapes}</image>'
    return read_labeled(
        write_file(write_images(directory) / 'annotations.xml', make_cvat_xml(body))
    )


@pytest.mark.parametrize(
    'shape',
    [
        '<polygon label="cat" points="10,25;20.5,5;40,9"/>',
        '<ellipse label="Cat" cx="25" cy="15" rx="15" ry="10"/>',
        '<ellipse label="cat" cx="25" cy="15" rx="10" ry="15" rotation="270"/>',
        '<box label="cat" xtl="15" ytl="0" xbr="35" ybr="30" rotation="90.00"/>',
        '<mask label="cat" rle="0, 600" left="10" top="5" width="30" height="20"/>',
    ],
)
def test_shapes_become_bounding_boxes(shape, tmp_path):
    assert summarize_images(read_shapes(shape, tmp_path)) == {
        'a': ((80, 40), [('cat', 10, 5, 40, 25)])
    }


def test_flags_are_parsed_and_tags_are_skipped(tmp_path):
    box = (
        '<box label="dog" xtl="1" ytl="1" xbr="9" ybr="9"><attribute name="{}">{}</attribute></box>'
    )
    shapes = (
        box.format('difficult', 'true')
        + box.format('iscrowd', 'True')
        + box.format('difficult', 'false')
    )
    result = read_shapes(shapes + '<tag label="cat"/>', tmp_path)
    assert result.images.difficult.tolist() == [True, False, False]
    assert result.images.crowd.tolist() == [False, True, False]
    assert '1 <tag> skipped' in format_problems(result)


def test_invalid_shape_error_names_line(tmp_path):
    with pytest.raises(UserError, match='line 3: a <box> lacks its label or a number'):
        read_shapes('<box label="cat" xtl="1"/>', tmp_path)


def test_video_frames_without_objects_are_negatives(tmp_path):
    write_images(tmp_path / 'images', {f'frame_00000{n}': ((80, 40), []) for n in range(3)}, '.PNG')
    box = '<box frame="{}" outside="{}" xtl="1" ytl="2" xbr="9" ybr="8"/>'
    track = f'<track label="dog">{box.format(1, 0)}{box.format(2, 1)}</track>'
    result = read_labeled(write_file(tmp_path / 'annotations.xml', make_cvat_xml(track)))
    assert summarize_images(result) == {
        'frame_000000': ((80, 40), []),
        'frame_000001': ((80, 40), [('dog', 1, 2, 9, 8)]),
        'frame_000002': ((80, 40), []),
    }
    meta = '<start_frame>1</start_frame><stop_frame>2</stop_frame>'
    result = read_labeled(write_file(tmp_path / 'annotations.xml', make_cvat_xml(track, meta)))
    assert list(summarize_images(result)) == ['frame_000001', 'frame_000002']


def test_tracks_of_several_videos_are_rejected(tmp_path):
    content = make_cvat_xml('<track label="dog"/>', '<tasks><task/><task/></tasks>')
    with pytest.raises(UserError, match="several videos; export it as 'CVAT for images'"):
        read_labeled(write_file(tmp_path / 'annotations.xml', content))
