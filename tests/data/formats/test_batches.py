"""Source directories with several batches, split lists, predictions and unused files."""

import json

import numpy as np
import pytest

from mmssod.data.detections import Detections
from mmssod.data.files import MANIFEST_NAME
from mmssod.data.formats import read_annotation_dataset, read_labeled
from mmssod.data.formats.writers import open_writer
from mmssod.errors import UserError
from tests.annotation_files import (
    TRUTH,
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

SECOND_BATCH = {'c': ((50, 50), [('dog', 5, 5, 45, 25)])}
PREDICTED = [('dog', 2, 4, 22, 24)]


def write_coco(directory, truth):
    write_file(write_images(directory, truth) / 'labels.json', make_coco_dict(truth))


def write_voc(directory, truth):
    write_voc_labels(write_images(directory, truth), truth)


def write_yolo(directory, truth):
    write_file(
        write_yolo_labels(write_images(directory, truth), truth) / 'classes.txt', 'cat\ndog\n'
    )


def write_cvat(directory, truth):
    write_file(
        write_images(directory, truth) / 'annotations.xml',
        make_cvat_xml(make_cvat_image_elements(truth)),
    )


WRITERS = [write_coco, write_voc, write_yolo, write_cvat]


def write_predictions(format, output, image_directory, truth):
    detections = Detections(
        np.array([0]), np.array([[2.0, 4, 22, 24]]), np.array([0.9]), np.array([0])
    )
    with open_writer(format, output, ['dog', 'cat'], image_directory) as writer:
        for stem, (size, _) in truth.items():
            writer.add(image_directory / f'{stem}.jpg', size, detections)


def correct_prediction(output, stem):
    """Change the class of one image's prediction from dog to cat."""
    [path] = [item for item in output.rglob(f'{stem}.*') if item.suffix in ('.txt', '.xml')]
    text = path.read_text()
    write_file(path, text.replace('dog', 'cat') if path.suffix == '.xml' else '1' + text[1:])


@pytest.mark.parametrize('write_first', WRITERS)
@pytest.mark.parametrize('write_second', WRITERS)
def test_batches_in_any_formats_are_merged(write_first, write_second, tmp_path):
    write_first(tmp_path / 'monday', TRUTH)
    write_second(tmp_path / 'tuesday', SECOND_BATCH)
    result = read_labeled(tmp_path)
    assert (summarize_images(result), result.problems) == (TRUTH | SECOND_BATCH, [])
    assert result.images.classes == ('cat', 'dog')


@pytest.mark.parametrize('write_second', [write_coco, write_yolo, write_cvat])
def test_batches_share_one_directory(write_second, tmp_path):
    truth = {f'{index:02}': TRUTH['a'] for index in range(25)}
    write_voc(tmp_path, truth)
    write_second(tmp_path, SECOND_BATCH)
    write_images(tmp_path, {'unannotated': ((9, 9), [])})
    result = read_labeled(tmp_path)
    assert summarize_images(result) == truth | SECOND_BATCH
    [problem] = result.problems
    assert '1 image not used' in problem.message and 'unannotated.jpg' in problem.message


def test_later_batch_overrides_a_copied_image(tmp_path):
    corrected = {'a': ((80, 40), PREDICTED)}
    write_voc(tmp_path / 'round2', TRUTH)
    write_coco(tmp_path / 'round10', corrected)
    result = read_labeled(tmp_path)
    assert (len(result.images), summarize_images(result)) == (3, TRUTH | corrected)
    assert 'the annotations of round10/labels.json are used' in format_problems(result)


def test_batch_beside_a_split_dataset_is_training_data(tmp_path):
    write_coco(tmp_path / 'train', TRUTH)
    write_coco(tmp_path / 'valid', {'v': TRUTH['a']})
    write_coco(tmp_path / 'extra', SECOND_BATCH)
    assert summarize_images(read_labeled(tmp_path)) == TRUTH | SECOND_BATCH


def test_image_list_does_not_erase_labels(tmp_path):
    write_voc(tmp_path / 'a', TRUTH)
    write_file(tmp_path / 'splits/unlabeled.json', make_coco_dict() | dict(annotations=[]))
    result = read_labeled(tmp_path)
    assert summarize_images(result) == TRUTH
    assert 'unlabeled.json: not used' in format_problems(result)


@pytest.mark.parametrize('format', ['yolo', 'voc', 'coco'])
def test_uncorrected_predictions_are_reported_unless_they_are_the_source(format, tmp_path):
    write_voc(tmp_path, TRUTH)
    output = tmp_path / ('round2.json' if format == 'coco' else 'round2')
    write_predictions(format, output, tmp_path, TRUTH)
    result = read_labeled(tmp_path)
    assert summarize_images(result) == TRUTH
    [problem] = result.problems
    assert problem.file == str(output) and 'without any correction' in problem.message
    assert summarize_images(read_labeled(output))['a'] == ((80, 40), PREDICTED)


@pytest.mark.parametrize('format', ['yolo', 'voc'])
def test_only_corrected_predictions_override_labels(format, tmp_path):
    write_voc(tmp_path / 'shots', TRUTH)
    write_images(tmp_path / 'shots', SECOND_BATCH)
    write_predictions(format, tmp_path / 'round2', tmp_path / 'shots', TRUTH | SECOND_BATCH)
    correct_prediction(tmp_path / 'round2', 'a')
    result = read_labeled(tmp_path)
    expected = TRUTH | {'a': ((80, 40), [('cat', 2, 4, 22, 24)]), 'c': ((50, 50), PREDICTED)}
    assert (len(result.images), summarize_images(result)) == (4, expected)
    assert len(result.problems) == 2
    assert '1 unmodified prediction used as labels: c.' in format_problems(result)
    assert 'a.jpg: is labeled in both' in format_problems(result)


def test_predictions_with_an_empty_marker_are_used(tmp_path):
    write_voc(tmp_path, TRUTH)
    write_yolo(tmp_path / 'round2', SECOND_BATCH)
    write_file(tmp_path / 'round2' / MANIFEST_NAME, '')
    assert summarize_images(read_labeled(tmp_path)) == TRUTH | SECOND_BATCH


@pytest.mark.parametrize('splits', [('train', 'val'), ('val',)])
def test_corrected_validation_image_stays_in_validation(splits, tmp_path):
    write_voc(tmp_path / 'train', TRUTH)
    write_voc(tmp_path / 'valid', SECOND_BATCH)
    write_predictions('yolo', tmp_path / 'round2', tmp_path / 'valid', SECOND_BATCH)
    correct_prediction(tmp_path / 'round2', 'c')
    expected = dict(train=TRUTH, val={'c': ((50, 50), [('cat', 2, 4, 22, 24)])})
    results = read_annotation_dataset(tmp_path, splits=splits)
    assert {split: summarize_images(parse_result) for split, parse_result in results.items()} == {
        split: expected[split] for split in splits
    }


@pytest.mark.parametrize('write', WRITERS)
@pytest.mark.parametrize(
    ('directory', 'line'),
    [('', './data/{}.jpg'), ('splits', '{}'), ('', 'C:\\set\\{0}.JPG labels\\{0}.xml')],
)
def test_split_lists_apply_to_every_format(write, directory, line, tmp_path):
    write(tmp_path / 'data', TRUTH | SECOND_BATCH)
    write_file(tmp_path / directory / 'train.txt', '# first\n' + '\n'.join(map(line.format, TRUTH)))
    write_file(tmp_path / directory / 'valid.txt', line.format('c'))
    results = read_annotation_dataset(tmp_path)
    assert {
        split: summarize_images(parse_result) for split, parse_result in results.items()
    } == dict(train=TRUTH, val=SECOND_BATCH)
    assert results['train'].problems == []


def test_split_lists_distinguish_equal_names_and_report_omissions(tmp_path):
    write_voc(tmp_path / 'monday', TRUTH)
    write_voc(tmp_path / 'tuesday', {'a': SECOND_BATCH['c']})
    write_file(
        tmp_path / 'train.txt', 'monday/a.jpg\ntuesday/a.jpg\nmonday/gone.jpg\nmonday/empty.jpg'
    )
    write_file(tmp_path / 'val.txt', 'tuesday/a.jpg')
    results = read_annotation_dataset(tmp_path)
    assert summarize_images(results['train']) == {stem: TRUTH[stem] for stem in ('a', 'empty')}
    assert summarize_images(results['val']) == {'a': SECOND_BATCH['c']}
    assert all(
        name in format_problems(results['train']) for name in ('gone.jpg', 'b.v2.xml', 'b.v2.jpg')
    )


def test_images_outside_validation_list_are_training_data(tmp_path):
    write_yolo(tmp_path, TRUTH | SECOND_BATCH)
    write_file(tmp_path / 'val.txt', 'c.jpg')
    assert [
        summarize_images(parse_result)
        for parse_result in read_annotation_dataset(tmp_path).values()
    ] == [
        TRUTH,
        SECOND_BATCH,
    ]


def test_unsupported_label_files_and_unannotated_images_are_reported(tmp_path):
    write_coco(tmp_path, TRUTH)
    write_images(tmp_path / 'night', SECOND_BATCH)
    write_file(tmp_path / 'night/c.txt', 'Car 0.0 0 -1.5 5 5 45 25')
    write_file(tmp_path / 'createml.json', json.dumps([dict(image='c.jpg', annotations=[])]))
    write_file(tmp_path / 'boxes.csv', 'c.jpg,5,5,45,25,dog')
    write_file(tmp_path / 'README.txt', 'Three images.')
    text = format_problems(read_labeled(tmp_path))
    assert all(name in text for name in ('c.jpg', 'c.txt', 'createml.json', 'boxes.csv'))
    assert 'README' not in text


def test_two_versions_in_one_batch_are_rejected(tmp_path):
    write_images(tmp_path / 'images')
    write_voc_labels(tmp_path / 'annotations')
    write_voc_labels(tmp_path / 'annotations_old', {'a': TRUTH['a']})
    with pytest.raises(UserError, match='annotations_old, annotations'):
        read_labeled(tmp_path)
