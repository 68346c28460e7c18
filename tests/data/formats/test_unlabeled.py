import os

import pytest

from mmssod.data.formats import read_unlabeled, unlabeled
from mmssod.errors import UserError
from tests.annotation_files import TRUTH, make_coco_dict, write_file, write_images


def get_relative_paths(images, root):
    return [os.path.relpath(path, root) for path in images.paths]


def test_read_unlabeled_skips_hidden_and_non_image_files(tmp_path):
    root, expected = (
        tmp_path / 'photos',
        ['B.JPG', 'a.png', 'x/a.png', 'x/é 1.webp', 'y/\udcff.jpg'],
    )
    for name in [
        *expected,
        'Thumbs.db',
        'x/._a.png',
        '.cache/a.jpg',
        '__MACOSX/a.jpg',
        '../out.jpg',
    ]:
        write_file(root / name, '')  # never opened
    (root / 'directory.jpg').mkdir()
    os.mkfifo(root / 'pipe.jpg')
    for link, target in dict(up=tmp_path, again=root / 'x', loop='loop').items():
        (root / 'y' / link).symlink_to(target)
    images = read_unlabeled(root)
    assert get_relative_paths(images, root) == expected
    assert (images.sizes.tolist(), len(images.boxes)) == ([[0, 0]] * 5, 0)
    assert get_relative_paths(read_unlabeled(root / 'a.png'), root) == ['a.png']


@pytest.mark.parametrize('is_large', [False, True])
@pytest.mark.parametrize(
    'line', ['{}.jpg', 'images\\{}.jpg', '"ROOT/images/{}.jpg"', '/old/{}.jpg', '{}']
)
def test_read_unlabeled_resolves_list_entries(line, is_large, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr(unlabeled, '_MAX_SEARCHED_BYTES', 0)
    write_images(tmp_path / 'images')
    lines = [line.replace('ROOT', str(tmp_path)).format(stem) for stem in ('empty', 'a', 'b.v2')]
    path = write_file(
        tmp_path / 'list.txt', '\ufeff# photos\r\n' + '\r\n\r\n'.join([*lines, 'notes.txt'])
    )
    expected = ['images/empty.jpg', 'images/a.jpg', 'images/b.v2.jpg']
    assert get_relative_paths(read_unlabeled(path), tmp_path) == expected


def test_voc_list_keeps_missing_image_for_reporting(tmp_path):
    write_images(tmp_path / 'JPEGImages')
    path = write_file(tmp_path / 'ImageSets/Main/trainval.txt', 'a\ngone\n')
    assert get_relative_paths(read_unlabeled(path), tmp_path) == [
        'JPEGImages/a.jpg',
        'JPEGImages/gone',
    ]


@pytest.mark.parametrize('is_large', [False, True])
def test_read_unlabeled_reads_coco_image_info(is_large, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr(unlabeled, '_MAX_SEARCHED_BYTES', 0)
    write_images(tmp_path / 'unlabeled2017')
    content = dict(make_coco_dict(), annotations=[dict(nonsense=1)])
    del content['images'][2]['width']
    images = read_unlabeled(
        write_file(tmp_path / 'annotations/image_info_unlabeled2017.json', content)
    )
    assert get_relative_paths(images, tmp_path) == [f'unlabeled2017/{stem}.jpg' for stem in TRUTH]
    assert images.sizes.tolist() == [[80, 40], [40, 80], [0, 0]]
    assert (images.ids.tolist(), len(images.boxes)) == ([1, 2, 3], 0)


def test_read_unlabeled_rejects_directory_without_images(tmp_path):
    write_file(tmp_path / 'a.cr2', '')
    with pytest.raises(UserError, match='no images'):
        read_unlabeled(tmp_path)
