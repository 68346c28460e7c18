import re

import pytest

from mmssod.data.formats import read_annotation_dataset, read_labeled
from mmssod.errors import UserError
from tests.annotation_files import (
    TRUTH,
    format_problems,
    summarize_images,
    write_file,
    write_images,
    write_yolo_labels,
)


@pytest.fixture
def source(tmp_path):
    write_images(tmp_path / 'images')
    write_yolo_labels(tmp_path / 'labels')
    write_file(tmp_path / 'data.yaml', 'train: images\nval: images\nnames: [cat, dog]\n')
    return tmp_path


@pytest.mark.parametrize(
    'text',
    [
        '\ufeff\r\n1.0\t.25  0.5 0.5 5e-1 \r\n\r\n',
        '1 0,25 0,5 0,5 0,5',
        '# a comment\n1 0.25 0.5 0.5 0.5 0.93',
        '1 0 0.25 0.5 0.3 0.2 0.75',
        '1 0 0.5 0.25 0.25 0.5 0.5 0.25 0.75',
    ],
)
def test_reader_accepts_syntax_variants(text, source):
    (source / 'labels/b.v2.txt').unlink()
    write_file(source / 'labels/B.V2.TXT', text)
    assert {
        split: summarize_images(parse_result)
        for split, parse_result in read_annotation_dataset(source).items()
    } == {'train': TRUTH}


def test_declared_keypoints_are_not_parsed_as_polygon(source):
    write_file(source / 'labels/b.v2.txt', '1 0.25 0.5 0.5 0.5 0.1 0.1 2 0.9 0.9 2')
    write_file(source / 'data.yaml', 'train: images\nkpt_shape: [2, 3]\nnames: [cat, dog]\n')
    assert summarize_images(read_labeled(source)) == TRUTH


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('2 0.5 0.5 0.1 0.1', 'class 2, but .*data.yaml'),
        ('0 20 20 10 10', 'pixels'),
        ('\n0 0.5 0.5 0.1', 'line 2'),
        ('cat 0.5 0.5 0.1 0.1', 'line 1'),
    ],
)
def test_invalid_row_error_names_file(text, message, source):
    write_file(source / 'labels/b.v2.txt', text)
    with pytest.raises(UserError, match=f'b.v2.txt.*{message}'):
        read_labeled(source)


def test_image_without_label_file_is_reported_as_negative(source):
    (source / 'labels/empty.txt').unlink()
    result = read_labeled(source)
    assert summarize_images(result) == TRUTH
    assert 'empty.jpg' in format_problems(result)


def test_class_names_remain_strings(source):
    write_file(source / 'data.yaml', 'names: [no, 007]')
    assert read_labeled(source).images.classes == ('no', '007')
    (source / 'data.yaml').unlink()
    result = read_labeled(source)
    assert result.images.classes == ('0', '1')
    assert 'classes.txt' in format_problems(result)


def test_missing_val_path_is_reported(source):
    write_file(source / 'data.yaml', 'train: images\nval: ../valid/pictures\nnames: [cat, dog]\n')
    [(split, result)] = read_annotation_dataset(source).items()
    assert split == 'train' and 'valid/pictures' in format_problems(result)


@pytest.mark.parametrize(
    'suffix', [' 0.1 0.1 2 0.9 0.9 2', ' 0.1 0.1 1 0 0 0', ' 0 0 0' * 3, '\n' + 'nan ' * 5]
)
def test_undeclared_keypoints_and_nan_rows_are_ignored(suffix, source):
    write_file(source / 'labels/b.v2.txt', f'1 0.25 0.5 0.5 0.5{suffix}')
    assert summarize_images(read_labeled(source)) == TRUTH


def test_polygon_that_resembles_keypoints_follows_the_other_rows(source):
    write_file(source / 'labels/a.txt', '0 0.5 0.5 0.75 0.5 0.8 0.6 1 0.9 0.6 1')
    write_file(source / 'labels/b.v2.txt', '1 0 0.25 0.5 0.3 0.2 0.75')
    assert summarize_images(read_labeled(source))['a'] == ((80, 40), [('cat', 40, 20, 80, 40)])


@pytest.mark.parametrize('config', ['', 'train: [one, two]\nnames: [cat, dog]'])
def test_each_directory_uses_its_own_class_list(config, tmp_path):
    write_file(tmp_path / 'data.yaml', config)
    for directory, stem, names in (('one', 'a', 'cat\ndog'), ('two', 'b.v2', 'dog\ncat')):
        truth = {stem: TRUTH[stem]}
        write_file(
            write_yolo_labels(write_images(tmp_path / directory, truth), truth) / 'classes.txt',
            names,
        )
    expected = {'a': TRUTH['a'], 'b.v2': ((40, 80), [('cat', 0, 20, 20, 60)])}
    assert summarize_images(read_labeled(tmp_path)) == expected


def test_blank_class_line_keeps_its_index(source):
    (source / 'data.yaml').unlink()
    write_file(source / 'classes.txt', 'cat\n\ndog\npin\n')
    with pytest.raises(UserError, match=r'line 2 of .*classes\.txt is blank'):
        read_labeled(source)
    for path in (source / 'labels').iterdir():
        write_file(path, re.sub('(?m)^1 ', '2 ', path.read_text()))
    result = read_labeled(source)
    assert (summarize_images(result), result.images.classes) == (TRUTH, ('cat', 'dog', 'pin'))


@pytest.mark.parametrize(
    ('images', 'labels'),
    [('Images', 'Annotations'), ('image', 'label'), ('shots', 'boxes'), ('x/imgs', 'x/labels')],
)
def test_reader_accepts_alternative_directory_names(images, labels, tmp_path):
    write_images(tmp_path / images)
    write_file(write_yolo_labels(tmp_path / labels).parent / 'classes.txt', 'cat\ndog')
    result = read_labeled(tmp_path)
    assert (summarize_images(result), result.problems) == (TRUTH, [])


@pytest.mark.parametrize('entry', ['.', '[images/a.jpg, images/b.v2.jpg, images/empty.jpg]'])
def test_subset_entry_is_a_parent_directory_or_images(entry, source):
    write_file(source / 'data.yaml', f'train: {entry}\nnames: [cat, dog]\n')
    result = read_labeled(source)
    assert (len(result.images), summarize_images(result), result.problems) == (3, TRUTH, [])


def test_config_without_names_defines_subsets(source):
    write_file(source / 'data.yaml', 'train: one.txt\nval: two.txt\nnight: night.txt\nnc: 3\n')
    for name, stem in (('one', 'a'), ('two', 'b.v2'), ('night', 'empty')):
        write_file(source / f'{name}.txt', f'images/{stem}.jpg')
    results = read_annotation_dataset(source)
    assert [list(summarize_images(parse_result)) for parse_result in results.values()] == [
        ['a'],
        ['b.v2'],
    ]
    assert results['train'].images.classes == ('0', '1', '2')
    assert "the subset 'night'" in format_problems(results['train'])


def test_percent_encoded_label_name_matches_image(source):
    (source / 'images/a.jpg').rename(source / 'images/pi\u00e8ce 3.jpg')
    (source / 'labels/a.txt').rename(source / 'labels/pi%C3%A8ce%203.txt')
    assert summarize_images(read_labeled(source))['pi\u00e8ce 3'] == TRUTH['a']


def test_directory_of_negatives_is_used(tmp_path):
    for stem in TRUTH:
        write_yolo_labels(write_images(tmp_path / stem, {stem: TRUTH[stem]}), {stem: TRUTH[stem]})
    write_file(tmp_path / 'classes.txt', 'cat\ndog')
    assert summarize_images(read_labeled(tmp_path)) == TRUTH


@pytest.mark.parametrize(
    'keypoints', ['.2 .4 .4 .6', '.2 .4 0 0', '.2 .4 .93 .4 .6 .88', '.2 .4 .93 .7']
)
def test_ambiguous_keypoint_rows_need_a_data_yaml(keypoints, source):
    (source / 'data.yaml').unlink()
    write_file(source / 'labels/b.v2.txt', f'1 0.25 0.5 0.5 0.5 {keypoints}')
    with pytest.raises(UserError, match=r'b\.v2\.txt.*polygons.*kpt_shape'):
        read_labeled(source)
    write_file(source / 'labels/data.yaml', 'names: [cat, dog]')
    assert any('read as polygons' in item.message for item in read_labeled(source).problems)
    write_file(source / 'labels/data.yaml', 'names: [cat, dog]\nkpt_shape: [2, 2]')
    assert summarize_images(read_labeled(source)) == TRUTH


@pytest.mark.parametrize(
    'rows',
    [
        ['0 .5 .5 .6 .5 .6 .6 .5 .6'],  # a rotated box
        ['0 .5 .5 .6 .5 .6 .6', '0 .4 .4 .5 .4 .5 .5 .45 .55'],  # different lengths
        ['0 .5 .5 .6 .5 .6 .6', '0 .8 .8 .9 .8 .9 .9'],  # no valid leading box
    ],
)
def test_small_polygons_are_not_ambiguous(rows, source):
    (source / 'data.yaml').unlink()
    write_file(source / 'labels/b.v2.txt', '\n'.join(rows))
    _, boxes = summarize_images(read_labeled(source))['b.v2']
    assert len(boxes) == len(rows) and boxes[0][1:] == pytest.approx((20, 40, 24, 48))
