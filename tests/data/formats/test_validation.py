"""Boxes must align with the object in whichever coordinate frame they were drawn."""

import pytest
from PIL import Image, ImageOps

from mmssod.data.formats import read_labeled
from mmssod.data.images import read_image
from mmssod.errors import UserError
from tests.annotation_files import format_problems, make_coco_dict, write_file, write_yolo_labels

STORED, BOX = (80, 40), (50, 4, 70, 14)


def write_oriented_image(path, orientation):
    """Write a white object on black; return the size and box that a viewer shows."""
    image, exif = Image.new('L', STORED), Image.Exif()
    image.paste(255, BOX)
    exif[0x0112] = orientation
    image.save(path.with_suffix('.png'), exif=exif)
    upright = ImageOps.exif_transpose(Image.open(path.with_suffix('.png')))
    return upright.size, upright.getbbox()


def read_declared(directory, declared, **options):
    truth = {stem: (size, [('cat', *box)]) for stem, (size, box) in declared.items()}
    return read_labeled(
        write_file(directory / 'labels.json', make_coco_dict(truth, '{}.png')), **options
    )


def assert_boxes_aligned(result):
    images = result.images
    for path, size, box in zip(images.paths, images.sizes, images.boxes, strict=True):
        upright_image = Image.fromarray(read_image(path))
        assert (tuple(size), tuple(box)) == (upright_image.size, upright_image.getbbox())


@pytest.mark.parametrize('scale', [1, 0.5, 3])
@pytest.mark.parametrize('exif', ['applied', 'ignored'])
def test_boxes_align_for_every_orientation_and_exif_mode(exif, scale, tmp_path):
    declared = {}
    for orientation in range(1, 9):
        upright = write_oriented_image(tmp_path / str(orientation), orientation)
        drawn = upright if exif == 'applied' else (STORED, BOX)
        declared[str(orientation)] = [[scale * item for item in values] for values in drawn]
    result = read_declared(tmp_path, declared)
    assert_boxes_aligned(result)
    assert result.images.areas.tolist() == [200] * 8


def test_180_degree_rotation_is_reported_and_resolved_by_exif_option(tmp_path):
    upright = write_oriented_image(tmp_path / 'a', 3)
    result = read_declared(tmp_path, {'a': upright})
    assert_boxes_aligned(result)
    assert '--exif' in format_problems(result)
    assert_boxes_aligned(read_declared(tmp_path, {'a': (STORED, BOX)}, exif='ignored'))


def test_frame_is_inferred_from_boxes_without_declared_size(tmp_path):
    upright_box = write_oriented_image(tmp_path / 'a', 6)[1]
    assert_boxes_aligned(read_declared(tmp_path, {'a': ((0, 0), BOX)}))
    assert_boxes_aligned(read_declared(tmp_path, {'a': ((0, 0), upright_box)}))


def test_upright_boxes_align_if_stored_size_is_declared(tmp_path):
    # Only the first box reaches outside the declared size, but one tool drew both.
    declared = {
        str(orientation): (
            STORED,
            write_oriented_image(tmp_path / str(orientation), orientation)[1],
        )
        for orientation in (6, 8)
    }
    assert_boxes_aligned(read_declared(tmp_path, declared))


def test_normalized_boxes_follow_exif_option(tmp_path):
    size, box = write_oriented_image(tmp_path / 'a', 6)
    assert_boxes_aligned(read_labeled(write_yolo_labels(tmp_path, {'a': (size, [('cat', *box)])})))
    write_yolo_labels(tmp_path, {'a': (STORED, [('cat', *BOX)])})
    assert_boxes_aligned(read_labeled(tmp_path, exif='ignored'))


def test_declared_size_is_ignored_if_boxes_exceed_it(tmp_path):
    write_oriented_image(tmp_path / 'a', 1)
    assert_boxes_aligned(read_declared(tmp_path, {'a': ((40, 80), BOX)}))
    assert_boxes_aligned(read_declared(tmp_path, {'a': ((40, 20), BOX)}))


def test_aspect_ratio_mismatch_requires_size_mismatch_option(tmp_path):
    write_oriented_image(tmp_path / 'a', 1)
    stretched = {'a': ((80, 80), (50, 8, 70, 28))}
    with pytest.raises(UserError, match=r'a.png is 80x40 but declared 80x80.*--size-mismatch'):
        read_declared(tmp_path, stretched)
    assert_boxes_aligned(read_declared(tmp_path, stretched, size_mismatch='scale'))
    assert_boxes_aligned(read_declared(tmp_path, {'a': ((80, 80), BOX)}, size_mismatch='keep'))
    assert_boxes_aligned(read_declared(tmp_path, {'a': ((160, 160), (100, 16, 140, 56))}))


def test_label_studio_boxes_are_upright_despite_the_declared_size(tmp_path):
    write_oriented_image(tmp_path / 'a', 6)
    content = make_coco_dict({'a': (STORED, [('cat', 3, 8, 12, 28)])}, '{}.png')
    content['info'] = dict(contributor='Label Studio')
    result = read_labeled(write_file(tmp_path / 'result.json', content))
    assert result.images.boxes.tolist() == [[3, 8, 12, 28]]
