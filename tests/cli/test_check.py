import json
import subprocess
import sys

from mmssod.cli import main
from tests.annotation_files import (
    VAL_TRUTH,
    make_coco_dict,
    write_file,
    write_images,
    write_voc_labels,
)

EXPECTED_COUNTS = dict(images=3, boxes=3, dropped=0, boxes_per_class=dict(cat=1, dog=2))


def test_check_prints_json_without_importing_torch(tmp_path):
    code = (
        'import sys; from mmssod.cli import main; main(sys.argv[1:]);'
        "assert not {'torch', 'mmengine'} & set(sys.modules)"
    )
    command = [
        sys.executable,
        '-c',
        code,
        'check',
        write_voc_labels(write_images(tmp_path)),
        '--json',
    ]
    summary = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert (summary['labeled'], summary['problems']) == (EXPECTED_COUNTS, [])
    assert summary['sizes']['labeled']['boxes'] == [[20, 20], [20, 30], [20, 40]]


def test_check_lists_unreadable_images_once_and_fails(tmp_path, capsys):
    content = make_coco_dict()
    content['categories'][0]['name'] = '\x1b[2Jcat'
    write_file(write_images(tmp_path) / 'labels.json', content)
    (tmp_path / 'a.jpg').unlink()
    write_file(tmp_path / 'empty.jpg', (tmp_path / 'empty.jpg').read_bytes()[:-20])
    assert main(['check', str(tmp_path)]) == 1
    out, error = capsys.readouterr()
    assert (out.count('/a.jpg'), out.count('/empty.jpg')) == (1, 1)
    assert '2  dog' in out and '\\x1b[2Jcat' in out
    assert '2 of the annotated images' in error


def test_check_counts_real_datasets(shared_data, capsys):
    expected = json.loads((shared_data / 'exports/expected.json').read_text())
    actual = {}
    for name in expected:
        assert main(['check', str(shared_data / 'exports' / name), '--json']) == 0
        actual[name] = json.loads(capsys.readouterr().out)['labeled']
    assert actual == expected


def test_check_reads_config(tmp_path, capsys):
    write_voc_labels(write_images(tmp_path / 'set/train'))
    write_voc_labels(write_images(tmp_path / 'set/val', VAL_TRUTH), VAL_TRUTH)
    write_file(write_images(tmp_path / 'more', {'c': ((9, 9), [])}) / 'broken.jpg', '')
    data = dict(labeled=dict(path='set'), unlabeled=dict(more=dict(path='more')))
    base = "_base_ = 'mmssod::demo.py'"
    config = write_file(tmp_path / 'my.py', f'{base}\ndata = dict({data}, _delete_=True)')
    assert main(['check', str(config), '--data-root', str(tmp_path), '--json']) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary['labeled'], summary['val']['images']) == (EXPECTED_COUNTS, 1)
    assert (summary['unlabeled'], summary['unreadable']['unlabeled']) == ({'images': 2}, 1)
