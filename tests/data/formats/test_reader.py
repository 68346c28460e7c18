import os

import pytest

from mmssod.data.formats import read_annotation_dataset, read_labeled
from mmssod.errors import UserError
from tests.annotation_files import (
    TRUTH,
    VAL_TRUTH,
    format_problems,
    make_coco_dict,
    make_cvat_image_elements,
    make_cvat_xml,
    summarize_images,
    write_file,
    write_images,
    write_voc_labels,
    write_yolo_labels,
)

NAMES = 'names: [cat, dog]\n'


def write_both_splits(write):
    """Call `write(split, truth)` for a training and a validation split."""
    write('train', TRUTH)
    write('valid', VAL_TRUTH)


def write_coco_official(root):
    for split, truth in (('train2017', TRUTH), ('val2017', VAL_TRUTH)):
        write_images(root / split, truth)
        write_file(root / f'annotations/instances_{split}.json', make_coco_dict(truth))
        write_file(root / f'annotations/captions_{split}.json', dict(images=[], annotations=[]))


def write_coco_roboflow(root):
    for split, truth in (('train', TRUTH), ('valid', VAL_TRUTH), ('test', TRUTH)):
        write_file(
            write_images(root / split, truth) / '_annotations.coco.json', make_coco_dict(truth)
        )
    write_file(root / 'README.roboflow.txt', '12 images, 3 2 1')


def write_coco_cvat_project(root):
    for split, truth in (('Train', TRUTH), ('Validation', VAL_TRUTH)):
        write_images(root / 'images' / split, truth)
        write_file(root / f'annotations/instances_{split}.json', make_coco_dict(truth))


def write_coco_mediapipe(root):
    write_both_splits(
        lambda split, truth: write_file(
            write_images(root / split / 'images', truth).parent / 'labels.json',
            make_coco_dict(truth),
        )
    )


def write_voc_devkit(root):
    root /= 'VOCdevkit/VOC2007'
    truth = {**TRUTH, 'val/a': VAL_TRUTH['a']}
    (root / 'JPEGImages/val').mkdir(parents=True)
    write_images(root / 'JPEGImages', truth)
    write_images(root / 'SegmentationClass', suffix='.png')
    write_voc_labels(root / 'Annotations', truth)
    lists = dict(train='\n'.join(TRUTH), val='val/a', trainval='\n'.join(truth), cat_train='a 1')
    for name, text in lists.items():
        write_file(root / f'ImageSets/Main/{name}.txt', text)


def write_voc_roboflow(root):
    write_both_splits(
        lambda split, truth: write_voc_labels(write_images(root / split, truth), truth)
    )


def write_voc_mirrored(root):
    write_both_splits(
        lambda split, truth: (
            write_images(root / 'images' / split, truth),
            write_voc_labels(root / 'annotations' / split, truth),
        )
    )


def write_voc_images_by_class(root):
    write_both_splits(
        lambda split, truth: (
            write_images(root / split / 'images/cats', truth),
            write_voc_labels(root / split / 'annotations', truth),
        )
    )


def write_yolo_roboflow(root):
    write_both_splits(
        lambda split, truth: (
            write_images(root / split / 'images', truth),
            write_yolo_labels(root / split / 'labels', truth),
        )
    )
    write_file(
        root / 'data.yaml',
        f'train: ../train/images\nval: ../valid/images\ntest: ../test/images\n{NAMES}',
    )


def write_yolo_without_paths(root):
    write_both_splits(
        lambda split, truth: (
            write_images(root / 'images' / split, truth),
            write_yolo_labels(root / 'labels' / split, truth),
        )
    )
    write_file(root / 'classes.txt', '\ufeffcat\r\ndog \r\n\r\n')


def write_yolo_ultralytics(root):
    write_yolo_without_paths(root)
    (root / 'classes.txt').unlink()
    paths = 'path: C:\\Users\\me\\set\ntrain: images\\train\nval: [images/valid]\n'
    write_file(root / 'set.yml', f'{paths}names:\n  1: dog\n  0: cat\n'.replace('\n', '\r'))


def write_yolo_darknet(root):
    for split, truth in (('train', TRUTH), ('valid', VAL_TRUTH)):
        write_yolo_labels(write_images(root / f'obj_{split}_data', truth), truth)
        write_file(
            root / f'{split}.txt', ''.join(f'data/obj_{split}_data/{stem}.jpg\n' for stem in truth)
        )
    write_file(root / 'obj.names', 'cat\ndog')
    write_file(
        root / 'obj.data', 'train = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names'
    )


def write_cvat_project(root):
    write_both_splits(lambda split, truth: write_images(root / 'images' / split, truth))
    body = make_cvat_image_elements(VAL_TRUTH, 'subset="valid"') + make_cvat_image_elements(
        TRUTH, 'subset="train"'
    )
    write_file(root / 'annotations.xml', make_cvat_xml(body))


def write_voc_side_by_side(root):
    write_voc_labels(write_images(root))


def write_voc_custom_directory_names(root):
    write_images(root / 'shots')
    write_voc_labels(root / 'boxes')


def write_voc_oxford(root):
    write_images(root / 'images')
    write_images(root / 'annotations/trimaps', suffix='.png')
    write_voc_labels(root / 'annotations/xmls')


def write_voc_with_a_class_named_train(root):
    for directory, stem in zip(('train', 'car', 'bus'), TRUTH):
        write_voc_labels(write_images(root / directory, {stem: TRUTH[stem]}), {stem: TRUTH[stem]})


def write_yolo_label_studio(root):
    write_images(root / 'images')
    write_yolo_labels(root / 'labels')
    write_file(root / 'classes.txt', 'cat\ndog\n')
    write_file(root / 'notes.json', dict(categories=make_coco_dict()['categories'], info={}))


def write_yolo_labelimg(root):
    write_file(write_yolo_labels(write_images(root)) / 'classes.txt', 'cat\ndog\n')


def write_cvat_task(root):
    write_images(root / 'images')
    write_file(root / 'annotations.xml', make_cvat_xml(make_cvat_image_elements()))


def write_cvat_batches(root):
    for stem in TRUTH:
        write_images(root / f'images/batch {stem}', {stem: TRUTH[stem]})
    body = ''.join(
        make_cvat_image_elements({stem: TRUTH[stem]}, f'subset="batch {stem}"') for stem in TRUTH
    )
    write_file(root / 'annotations.xml', make_cvat_xml(body))


TRAIN_VAL_LAYOUTS = [
    write_coco_official,
    write_coco_roboflow,
    write_coco_cvat_project,
    write_coco_mediapipe,
    write_voc_devkit,
    write_voc_roboflow,
    write_voc_mirrored,
    write_voc_images_by_class,
    write_yolo_roboflow,
    write_yolo_without_paths,
    write_yolo_ultralytics,
    write_yolo_darknet,
    write_cvat_project,
]
TRAIN_ONLY_LAYOUTS = [
    write_voc_side_by_side,
    write_voc_custom_directory_names,
    write_voc_oxford,
    write_voc_with_a_class_named_train,
    write_yolo_label_studio,
    write_yolo_labelimg,
    write_cvat_task,
    write_cvat_batches,
]
UNUSED_PATHS = {
    write_coco_roboflow: 'test/_annotations.coco.json',
    write_voc_devkit: 'SegmentationClass',
    write_voc_oxford: 'trimaps',
}


@pytest.mark.parametrize('write', TRAIN_VAL_LAYOUTS + TRAIN_ONLY_LAYOUTS)
def test_reader_detects_layout_and_splits(write, tmp_path):
    root = tmp_path / 'labels' / 'test' / 'export'  # names above the root imply no split
    write(root / 'unzipped')
    write_file(root / '__MACOSX/unzipped/._a.xml', b'\0\5')
    write_file(root / 'unzipped/.ipynb_checkpoints/x.json', make_coco_dict())
    before = sorted(root.rglob('*'))
    results = read_annotation_dataset(root)
    expected = dict(train=TRUTH, val=VAL_TRUTH) if write in TRAIN_VAL_LAYOUTS else dict(train=TRUTH)
    assert {split: summarize_images(result) for split, result in results.items()} == expected
    assert results['train'].images.classes == ('cat', 'dog')
    problems = [str(problem) for result in results.values() for problem in result.problems]
    assert len(problems) == (write in UNUSED_PATHS)
    assert all('not used' in problem and UNUSED_PATHS[write] in problem for problem in problems)
    assert sorted(root.rglob('*')) == before


@pytest.mark.parametrize(
    ('write', 'path'),
    [
        (write_coco_official, 'annotations/instances_val2017.json'),
        (write_coco_roboflow, 'valid'),
        (write_voc_devkit, 'VOCdevkit/VOC2007/ImageSets/Main/val.txt'),
        (write_voc_mirrored, 'annotations/valid'),
        (write_voc_roboflow, 'valid/a.xml'),
        (write_yolo_roboflow, 'valid'),
        (write_yolo_roboflow, 'valid/images'),
        (write_yolo_ultralytics, 'labels/valid'),
        (write_yolo_darknet, 'valid.txt'),
    ],
)
def test_read_labeled_accepts_path_of_one_split(write, path, tmp_path):
    write(tmp_path)
    assert summarize_images(read_labeled(tmp_path / path)) == VAL_TRUTH


@pytest.mark.parametrize(
    'write',
    [
        write_coco_official,
        write_voc_side_by_side,
        write_yolo_label_studio,
        write_yolo_darknet,
        write_cvat_task,
    ],
)
def test_images_option_locates_external_images(write, tmp_path):
    write(tmp_path / 'export')
    for image in list(tmp_path.rglob('*.jpg')):
        image.unlink()
    assert 'missing' in format_problems(read_labeled(tmp_path / 'export'))
    result = read_labeled(tmp_path / 'export', write_images(tmp_path / 'disk/two'))
    assert (summarize_images(result), result.problems) == (TRUTH, [])


@pytest.mark.parametrize('write', TRAIN_VAL_LAYOUTS)
def test_missing_image_is_not_resolved_in_another_split(write, tmp_path):
    write(tmp_path)
    path = next(path for path in read_labeled(tmp_path).images.paths if path.endswith('/a.jpg'))
    os.remove(path)
    result = read_labeled(tmp_path)
    assert len(result.images) == len(TRUTH)
    [problem] = [problem for problem in result.problems if 'not used' not in problem.message]
    assert problem.file.endswith('/a.jpg') and 'missing' in problem.message


def test_two_formats_require_format_option(tmp_path):
    write_yolo_labelimg(tmp_path)
    write_voc_labels(tmp_path)
    with pytest.raises(UserError, match=r'as voc and as yolo.*--format'):
        read_labeled(tmp_path)
    assert summarize_images(read_labeled(tmp_path, format='yolo')) == TRUTH
    with pytest.raises(UserError, match="Did you mean 'yolo'"):
        read_labeled(tmp_path, format='yolov8')


def test_reader_rejects_ambiguous_annotation_files(tmp_path):
    for name in ('one.json', 'two.json'):
        write_file(write_images(tmp_path) / name, make_coco_dict())
    with pytest.raises(UserError, match=r'one.json, two.json'):
        read_annotation_dataset(tmp_path)
    write_file(tmp_path / 'train.json', make_coco_dict())
    assert 'not used' in format_problems(read_labeled(tmp_path))


@pytest.mark.parametrize(
    ('name', 'message'),
    [
        ('', 'no COCO JSON.*labels.csv'),
        ('labels.csv', 'not COCO'),
        ('all.zip', 'unpack'),
        ('gone', 'no file'),
    ],
)
def test_read_labeled_rejects_unknown_format(name, message, tmp_path):
    write_file(write_images(tmp_path) / 'labels.csv', 'a,b')
    write_file(tmp_path / 'all.zip', 'PK')
    with pytest.raises(UserError, match=message):
        read_labeled(tmp_path / name)
