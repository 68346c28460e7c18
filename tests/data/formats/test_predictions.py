import json

import numpy as np
import pytest
from PIL import Image

from mmssod.data.detections import Detections
from mmssod.data.formats import read_labeled
from mmssod.data.formats.predictions import report_uncorrected_files
from mmssod.data.formats.writers import open_writer


def write_predictions(root, format, output):
    detections = Detections(
        np.zeros(1, int), np.array([[1.0, 2, 9, 8]]), np.array([0.7]), np.zeros(1, int)
    )
    with open_writer(format, output, ['cat'], root) as writer:
        for index, name in enumerate(['a.png', 'b.png']):
            Image.new('L', (20, 10), index).save(root / name)
            writer.add(root / name, (20, 10), detections)


def get_messages(source):
    return ' '.join(problem.message for problem in read_labeled(source).problems)


@pytest.mark.parametrize('format', ['yolo', 'voc'])
def test_uncorrected_label_files_are_counted(format, tmp_path):
    write_predictions(tmp_path, format, output := tmp_path / 'out')
    assert '2 of 2 label files are uncorrected' in get_messages(output)
    for name, expected in [('a', '1 of 2 label files'), ('b', '')]:
        (file,) = (path for path in output.rglob(f'{name}.*') if path.suffix != '.png')
        file.write_text(file.read_text() + '\n')
        assert expected in get_messages(output)
    assert 'uncorrected' not in get_messages(output)


def test_coco_predictions_are_reported_until_a_box_is_added(tmp_path):
    write_predictions(tmp_path, 'coco', file := tmp_path / 'labels.json')
    assert 'uncorrected predictions of mmssod' in get_messages(tmp_path)
    content = json.loads(file.read_text())
    content['annotations'][0]['score'] = 9.5e-05
    file.write_text(json.dumps(content, indent=1))
    assert 'its boxes have a score' in get_messages(tmp_path)
    content['annotations'].append(dict(id=3, image_id=1, category_id=1, bbox=[9, 1, 5, 5]))
    file.write_text(json.dumps(content))
    assert get_messages(tmp_path) == ''


@pytest.mark.parametrize(
    ('name', 'predicted', 'corrected'),
    [
        ('a.json', '{"origin": "prediction"}', '{"origin": "prediction-changed"}'),
        ('a.xml', '<box label="a" source="auto"/>', '<box label="a" source="manual"/>'),
    ],
)
def test_annotation_tools_markers_count_only_if_every_box_has_one(
    name, predicted, corrected, tmp_path
):
    for content, expected_count in [(predicted * 2, 1), (predicted + corrected, 0), ('', 0)]:
        (tmp_path / name).write_text(content)
        assert len(report_uncorrected_files([str(tmp_path / name)])) == expected_count
