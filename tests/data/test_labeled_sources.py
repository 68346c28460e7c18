import json
import shutil
from pathlib import Path

import pytest

from mmssod.cli import main
from mmssod.config.load import load_config
from mmssod.data.formats import read_annotation_dataset
from mmssod.data.labeled_sources import merge_sources
from mmssod.data.load import load_data
from tests.annotation_files import write_voc_labels
from tests.synthetic_images import SIZE, write_annotations, write_distinct_images


def collect_labels(*image_sets):
    return {
        Path(images.paths[index]): images.classes[label]
        for images in image_sets
        for index, label in zip(images.box_images, images.labels)
    }


def test_cli_merges_formats_and_later_source_takes_precedence(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    first, second = (write_distinct_images(tmp_path / name, 10) for name in 'ab')
    write_annotations(tmp_path / 'a' / 'labels.json', first)
    write_voc_labels(
        tmp_path / 'b', {path.stem: (SIZE, [('CAT', 1, 1, 30, 30)]) for path in second}
    )
    write_annotations(tmp_path / 'fixes.json', first[:2], 'dog')
    assert main(['init', '--labeled', 'a', '--labeled', 'b', 'fixes.json', '--preset', 'cpu']) == 0
    data = load_data(load_config('my.py').data)
    expected = dict.fromkeys(first + second, 'cat') | dict.fromkeys(first[:2], 'dog')
    assert collect_labels(data.labeled, data.val) == expected
    for arguments in ['my.py'], ['a', 'b', 'fixes.json']:
        capsys.readouterr()
        assert main(['check', *arguments, '--json']) == 0
        problems = json.loads(capsys.readouterr().out)['problems']
        relabeled = [
            problem['file'] for problem in problems if 'labeled in both' in problem['message']
        ]
        assert relabeled == list(map(str, first[:2]))


def test_sources_keep_their_own_parts_beside_a_hold_out(tmp_path):
    train, val = (
        write_distinct_images(tmp_path / 'export' / part, 20) for part in ('train', 'valid')
    )
    for paths in train, val:
        write_annotations(paths[0].parent / '_annotations.coco.json', paths)
    extra = write_distinct_images(tmp_path / 'extra', 30)
    second = write_annotations(tmp_path / 'extra.json', extra)
    held_out = set(map(Path, load_data(dict(labeled=second)).val.paths))
    corrections = write_annotations(tmp_path / 'fixes.json', train + val[:1], 'dog')
    section = dict(labeled=[dict(path=tmp_path / 'export'), second, corrections])
    data = load_data(section)
    assert collect_labels(data.val) == dict.fromkeys([*val, *held_out], 'cat') | {val[0]: 'dog'}
    assert set(collect_labels(data.labeled)) == {*train, *extra} - held_out
    assert list(load_data(section, ['val']).val.paths) == list(data.val.paths)


def test_copied_project_reads_its_own_data_and_the_same_external_data(tmp_path, monkeypatch):
    project, copy = tmp_path / 'a', tmp_path / 'deeper' / 'Bob\'s "copy"'
    write_annotations(project / 'labels.json', write_distinct_images(project / 'photos', 8))
    external = write_distinct_images(tmp_path / 'external', 2)
    monkeypatch.chdir(project)
    for labeled, output in ('.', 'my.py'), (str(project / 'labels.json'), 'configs/my.py'):
        arguments = ['--unlabeled', str(tmp_path / 'external'), '--preset', 'cpu', '-o', output]
        assert main(['init', '--labeled', labeled, *arguments]) == 0
    shutil.copytree(project, copy)
    (tmp_path / 'child.py').write_text(f'_base_ = {str(copy / "my.py")!r}')
    for config in copy / 'my.py', copy / 'configs' / 'my.py', tmp_path / 'child.py':
        data = load_data(load_config(config).data)
        assert {path.parent for path in collect_labels(data.labeled, data.val)} == {copy / 'photos'}
        assert list(map(Path, data.unlabeled.paths)) == external


def write_yolo_copy(directory, originals, rows):
    """Copy `photos` under other names, with a label file for the first `len(rows)` of them."""
    directory.mkdir(parents=True)
    (directory / 'classes.txt').write_text('dog')
    copies = [Path(shutil.copy(path, directory / f'1a2b3c4d-{path.name}')) for path in originals]
    for path, row in zip(copies, rows):
        path.with_suffix('.txt').write_text(row)
    return copies


def read_and_merge(paths):
    return merge_sources(list(map(read_annotation_dataset, paths)), list(map(str, paths)))[0]


DOG_ROW = '0 0.5 0.5 0.2 0.2'


@pytest.mark.parametrize('sources', [['.'], ['a', 'b']])
def test_missing_label_file_does_not_override_but_empty_one_does(sources, tmp_path):
    originals = write_distinct_images(tmp_path / 'a', 4)
    write_annotations(tmp_path / 'a' / 'labels.json', originals)
    copies = write_yolo_copy(tmp_path / 'b', originals, [DOG_ROW, ''])
    result = read_and_merge([tmp_path / source for source in sources])['train']
    assert list(map(Path, result.images.paths)) == originals[2:] + copies[:2]
    assert collect_labels(result.images) == dict.fromkeys(originals[2:], 'cat') | {copies[0]: 'dog'}
    assert [
        Path(problem.file) for problem in result.problems if 'both' in problem.message
    ] == originals[:2]
    assert not any('no objects' in problem.message for problem in result.problems)


@pytest.mark.parametrize('sources', [['.'], ['a', 'b'], ['b', 'a']])
def test_labels_of_a_renamed_validation_image_are_used_for_validation(sources, tmp_path):
    originals = write_distinct_images(tmp_path / 'originals', 4)
    write_yolo_copy(tmp_path / 'data/a/train', originals[:2], [DOG_ROW] * 2)
    val = write_yolo_copy(
        tmp_path / 'data/a/val', originals[2:], [DOG_ROW] * (1 + (sources == ['.']))
    )
    extra = write_distinct_images(tmp_path / 'data/b', 1)
    copy = Path(shutil.copy(originals[3], tmp_path / 'data/b/renamed.jpg'))
    write_annotations(tmp_path / 'data/b/labels.json', [*extra, copy])
    parts = read_and_merge([tmp_path / 'data' / source for source in sources])
    assert collect_labels(parts['val'].images) == {val[0]: 'dog', copy: 'cat'}
    assert (len(parts['train'].images), len(parts['val'].images)) == (3, 2)
