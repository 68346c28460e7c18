import pytest

from mmssod.data.formats import read_labeled
from mmssod.errors import UserError
from tests.annotation_files import (
    TRUTH,
    format_problems,
    summarize_images,
    write_file,
    write_images,
    write_voc_labels,
)


def replace_text(path, old, new):
    text = path.read_text()
    assert old in text
    return write_file(path, text.replace(old, new))


@pytest.fixture
def source(tmp_path):
    return write_voc_labels(write_images(tmp_path))


@pytest.mark.parametrize('name', ['{}', 'C:\\old\\{}.JPG', 'empty.jpg', 'renamed.png', ''])
def test_xml_stem_takes_precedence_over_filename_element(name, tmp_path):
    assert (
        summarize_images(read_labeled(write_voc_labels(write_images(tmp_path), name=name))) == TRUTH
    )


def test_filename_element_is_fallback_for_renamed_xml(source):
    (source / 'a.xml').rename(source / '0001.XML')
    assert summarize_images(read_labeled(source)) == TRUTH


@pytest.mark.parametrize(
    ('old', 'new'),
    [
        ('<annotation>', '\ufeff<?xml version="1.0"?>\r\n<annotation verified="yes"><!-- x -->'),
        ('<annotation>', '\n\n<?xml version="1.0"?><annotation>'),
        ('<annotation>', '<annotation xmlns="urn:example">'),
        ('>cat<', '>\n cat <'),
        ('>10<', '> 10,0 <'),
        ('<width>80', '<width>0'),
        ('bndbox', 'BndBox'),
        (
            '<xmin>10</xmin><ymin>5</ymin><xmax>30</xmax>',
            '<xmax>10</xmax><ymin>5</ymin><xmin>30</xmin>',
        ),
        ('</object>', '<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part></object>'),
        (
            '<bndbox><xmin>10</xmin><ymin>5</ymin><xmax>30</xmax><ymax>25</ymax></bndbox>',
            '<polygon><x1>10</x1><y1>25</y1><x2>20</x2><y2>5</y2><x3>30</x3><y3>9</y3></polygon>',
        ),
    ],
)
def test_reader_accepts_syntax_variants(old, new, source):
    replace_text(source / 'a.xml', old, new)
    assert summarize_images(read_labeled(source)) == TRUTH


def test_reader_applies_declared_encoding(source):
    text = '<?xml version="1.0" encoding="GBK"?>' + (source / 'a.xml').read_text()
    write_file(source / 'a.xml', text.replace('cat', '猫').encode('gbk'))
    assert read_labeled(source).images.classes == ('dog', '猫')


def test_only_pascal_files_have_one_based_coordinates(source):
    element = '<source><database>The VOC2007 Database</database></source>'
    replace_text(source / 'a.xml', '</annotation>', f'{element}</annotation>')
    assert read_labeled(source).images.boxes.tolist() == [
        [9, 4, 30, 25],
        [39, 9, 60, 40],
        [0, 20, 20, 60],
    ]


def test_difficult_flag_is_parsed_and_empty_box_is_dropped(source):
    replace_text(source / 'b.v2.xml', '<difficult>0', '<difficult>1')
    replace_text(source / 'a.xml', '<xmax>30', '<xmax>10')
    result = read_labeled(source)
    assert (result.dropped, result.images.difficult.tolist()) == (1, [False, True])
    assert [problem.file for problem in result.problems] == [str(source / 'a.xml')]


def test_error_lists_every_invalid_file(source):
    replace_text(source / 'a.xml', '<ymin>5</ymin>', '')
    replace_text(source / 'b.v2.xml', '</annotation>', '')
    with pytest.raises(UserError, match=r'(?s)a.xml, line 2.*b.v2.xml is not valid XML'):
        read_labeled(source)


def test_image_without_xml_is_negative_only_if_listed(tmp_path):
    write_images(tmp_path / 'JPEGImages')
    (write_voc_labels(tmp_path / 'Annotations') / 'empty.xml').unlink()
    result = read_labeled(tmp_path)
    assert list(summarize_images(result)) == ['a', 'b.v2']
    assert 'empty.jpg' in format_problems(result)
    listing = write_file(
        tmp_path / 'ImageSets/Main/cat_train.txt', 'a  1\r\n\r\nb.v2 -1\r\nempty -1'
    )
    assert summarize_images(read_labeled(listing)) == TRUTH


def test_case_variant_classes_stay_separate_and_are_reported(source):
    replace_text(source / 'b.v2.xml', 'dog', 'Dog')
    result = read_labeled(source)
    assert result.images.classes == ('Dog', 'cat', 'dog')
    assert 'differ only by case' in format_problems(result)


@pytest.mark.parametrize(
    'shape',
    [
        '<bndbox><xmin>0</xmin><ymin>30</ymin><xmax>40</xmax><ymax>50</ymax></bndbox><attributes>'
        '<attribute><name>rotation</name><value>90.0</value></attribute></attributes>',
        '<robndbox><cx>20</cx><cy>40</cy><w>40</w><h>20</h><angle>1.570796</angle></robndbox>',
    ],
)
def test_rotated_boxes_become_bounding_boxes(shape, source):
    write_file(
        source / 'b.v2.xml', f'<annotation><object><name>dog</name>{shape}</object></annotation>'
    )
    assert summarize_images(read_labeled(source))['b.v2'] == ((40, 80), [('dog', 10, 20, 30, 60)])


def test_list_comments_are_skipped(tmp_path):
    write_images(tmp_path / 'JPEGImages')
    write_voc_labels(tmp_path / 'Annotations')
    write_file(tmp_path / 'ImageSets/Main/train.txt', '\n'.join(['# first batch', *TRUTH]))
    result = read_labeled(tmp_path)
    assert (summarize_images(result), result.problems) == (TRUTH, [])
