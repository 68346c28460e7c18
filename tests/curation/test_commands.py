import json
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import mmssod
from mmssod.apis import audit
from mmssod.apis._curation_setup import load_run
from mmssod.apis.audit import audit_labels
from mmssod.apis.select import select_images
from mmssod.cli import main
from mmssod.curation import findings
from mmssod.data.formats import read_labeled
from mmssod.data.video import VideoWriter
from mmssod.errors import UserError
from tests.synthetic_videos import make_texture


@pytest.fixture
def photos(tmp_path, shapes_run, shapes):
    """Three distinct images, among copies, labeled images, and blank and unreadable files."""
    (root := tmp_path / 'photos' / 'sub').mkdir(parents=True)
    for seed, name in enumerate(['../a.png', 'a.png', 'b #1.png']):
        Image.fromarray(make_texture(seed)).save(root / name)
    Image.open(root / 'a.png').save(root / 'recompressed.jpg', quality=95)
    shutil.copy(root / 'a.png', root / 'copy.png')
    for part, paths in json.loads((shapes_run / 'split.json').read_text()).items():
        shutil.copy(shapes / paths[0], root / f'{part}{Path(paths[0]).suffix}')
    Image.new('RGB', (40, 40)).save(root / 'blank.png')
    (root / 'broken.jpg').write_text('no image')
    return root.parent


def test_select_skips_duplicates_and_writes_pre_labels(
    shapes_run, photos, encoder, tmp_path, capsys
):
    output = tmp_path / 'next'
    arguments = [shapes_run, photos, '-n', 9, '-o', output, '--encoder', encoder, '--min-score', 0]
    assert main(['select', *map(str, arguments)]) == 0
    out, error = capsys.readouterr()
    assert 'Chose 3 of 9 images' in out and 'broken.jpg' in error and 'Fewer than 9' in error
    coco = COCO(output / 'predictions.json')
    assert {image['file_name'] for image in coco.imgs.values()} == {
        path.name for path in (output / 'images').iterdir()
    }
    assert len(ElementTree.parse(output / 'label-studio.xml').findall('.//Label')) == 3
    with pytest.raises(UserError, match='predictions without any correction'):
        read_labeled(output)

    # Submitting the predictions in Label Studio gives the boxes of the COCO file.
    tasks = json.loads((output / 'label-studio.json').read_text())
    assert all('annotations' not in task for task in tasks)
    export = [dict(data=task['data'], annotations=task['predictions']) for task in tasks]
    (output / 'export.json').write_text(json.dumps(export))
    expected, actual = read_labeled(output / 'predictions.json').images, read_labeled(output).images
    assert list(actual.paths) == list(expected.paths) and len(expected.boxes)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.02)
    assert main(['select', *map(str, arguments)]) == 1
    assert (output / 'export.json').exists()


def test_select_takes_video_and_excludes_an_earlier_selection(
    shapes_run, encoder, tmp_path, monkeypatch
):
    monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path / 'cache'))
    with VideoWriter(video := tmp_path / 'clip.mp4') as writer:
        for index in range(6):
            writer.write(make_texture(index // 2), float(index))
    model = mmssod.load(shapes_run)
    first = model.select(video, 2, tmp_path / 'next', encoder=encoder)
    second = model.select(video, 2, tmp_path / 'next2', encoder=encoder, exclude=first.paths)
    names = sorted(Path(path).name for path in first.paths + second.paths)
    assert names == ['clip_000000.jpg', 'clip_000002.jpg', 'clip_000004.jpg']
    with pytest.raises(UserError, match='holds the input images'):
        model.select(video, 2, tmp_path / 'next', encoder=encoder, exclude=first.paths)


def test_select_rejects_invalid_arguments(shapes_run, shapes, photos, encoder, tmp_path):
    labeled = shapes / json.loads((shapes_run / 'split.json').read_text())['labeled'][0]
    for images, options, message in [
        (photos, dict(count=0), 'count'),
        (photos, dict(encoder='no_such_model'), 'Cannot load the encoder'),
        (labeled, dict(encoder=encoder), 'None of the 1 images'),
    ]:
        with pytest.raises(UserError, match=message):
            select_images(shapes_run, images, output=tmp_path / 'next', **options)
    assert not (tmp_path / 'next').exists()


def test_audit_writes_ranked_findings_with_crops(shapes_run, encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(findings, 'MIN_SCORE', 0)  # Neither network is trained.
    arguments = [shapes_run, '-o', tmp_path / 'audit', '-n', 5, '--encoder', encoder]
    assert main(['audit', *map(str, arguments)]) == 0
    entries = json.loads((tmp_path / 'audit/findings.json').read_text())
    scores = [entry['score'] for entry in entries]
    assert len(scores) == 5 and scores == sorted(scores, reverse=True)
    for entry in entries:
        assert max(Image.open(tmp_path / 'audit' / entry['crop']).size) == findings.CROP_SIDE
        assert entry['crop'] in (tmp_path / 'audit/index.html').read_text()
    with pytest.raises(UserError, match='choose another output path'):
        audit_labels(shapes_run, tmp_path, encoder=encoder)


def test_audit_uses_the_annotations_pixels_if_the_files_are_resized(
    shapes_run, encoder, tmp_path, monkeypatch
):
    detector, data = load_run(shapes_run, None)
    enlarged = {
        part: replace(images, sizes=4 * images.sizes, boxes=4 * images.boxes)
        for part, images in dict(labeled=data.labeled, val=data.val).items()
    }
    monkeypatch.setattr(findings, 'MIN_SCORE', 0)
    expected = audit_labels(detector, tmp_path / 'a', encoder=encoder).findings
    monkeypatch.setattr(audit, 'load_run', lambda *_: (detector, replace(data, **enlarged)))
    actual = audit_labels(detector, tmp_path / 'b', encoder=encoder).findings
    np.testing.assert_allclose(
        [finding.suggested_box for finding in actual],
        [4 * np.array(finding.suggested_box) for finding in expected],
        atol=0.1,
    )
    assert [item.score for item in actual] == pytest.approx([item.score for item in expected])
