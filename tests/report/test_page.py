import json
import os
import shutil
import subprocess
from pathlib import Path

import cv2
import lxml.html
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmssod.analysis.runs import open_runs
from mmssod.apis.train import train_detector
from mmssod.datasets.inference_dataset import InferenceDataset
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.checkpoint.loading import build_model, get_checkpoint_config
from mmssod.models import View
from mmssod.models.detectors.step import Step
from mmssod.report.artifacts import load_artifacts
from mmssod.report.charts import Chart, Line
from tests.report.pages import (
    edit_checkpoint_config,
    get_gallery_images,
    get_text,
    run_report,
    set_detections,
)
from tests.tiny import make_tiny_config

MARKUP = '<img src=x onerror="alert(1)"><script>&amp; 猫 {{ 7*7 }}'


def train_with_classes(shapes, directory, names):
    """Train into `directory`, with the class `names` and with markup in the file names."""
    root = shutil.copytree(shapes, directory.parent / 'data')
    for file in (root / 'labeled.json', root / 'val.json'):
        content = json.loads(file.read_text())
        content['categories'] = [dict(id=n, name=name) for n, name in enumerate(names)]
        for number, annotation in enumerate(content['annotations']):
            annotation['category_id'] = number % len(names)
        file.write_text(json.dumps(content))
    for file in list((root / 'unlabeled').iterdir()):
        file.rename(file.with_name(MARKUP + file.name))
    cfg = make_tiny_config('combined', root, directory, default_hooks__logger__interval=2)
    cfg.model.detector.test_cfg.rcnn.score_thr = 0.001
    cfg.model.filters.cls.score.thr = cfg.model.filters.reg.score.thr = 0.001
    train_detector(cfg)


@pytest.fixture(scope='module', params=[1, 80])
def markup_report(request, shapes, tmp_path_factory):
    """The class names and the report of a run whose every name is markup."""
    directory = tmp_path_factory.mktemp('markup')
    names = [f'{MARKUP}{number}' for number in range(request.param)]
    train_with_classes(shapes, directory / MARKUP, names)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        return names, run_report(MARKUP), directory / 'report.html'


def test_page_escapes_names_and_is_self_contained(markup_report):
    names, page, file = markup_report
    assert [
        get_text(cell) for cell in page.find_class('per-class')[0].xpath('.//tbody//th')
    ] == names
    assert get_text(page.xpath('//h2')[0]) == MARKUP
    assert all(image.get('alt').startswith(MARKUP) for image in get_gallery_images(page))
    captions = page.xpath('//*[@class="thumbnail"]//span')
    assert {get_text(caption).partition(' 0.')[0] for caption in captions} <= set(names)
    assert page.find_class('box') and not page.xpath('//script | //*[@onerror]')
    assert all(link.startswith('data:image/jpeg') for _, _, link, _ in page.iterlinks())
    assert 'nan' not in get_text(page).split() and file.stat().st_size < 500_000


PROBE = """<iframe src="report.html" style="width:360px;border:0"></iframe><script>
onload = () => {
  const page = frames[0].document, all = (name) => [...page.querySelectorAll(name)];
  document.body.textContent = JSON.stringify({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    decoded: all('img').filter((image) => image.naturalWidth > 0).length,
    charts: all('.chart svg').map((svg) => svg.getBoundingClientRect().width),
    lines: all('.chart polyline').map((line) => line.points.length),
    name: page.querySelector('h2').textContent,
  });
};
</script>"""


@pytest.mark.skipif(not shutil.which('chromium'), reason='chromium is not on PATH')
def test_page_renders_at_mobile_width(markup_report, tmp_path):
    _, page, file = markup_report
    probe = file.with_name('probe.html')
    probe.write_text(PROBE)
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom
        --disable-background-networking --disable-component-update --allow-file-access-from-files"""
    command = ['chromium', *flags.split(), f'--user-data-dir={tmp_path}', probe.as_uri()]
    command += ['--no-sandbox'] if os.geteuid() == 0 else []
    dom = subprocess.run(command, capture_output=True, encoding='utf-8', timeout=120, check=True)
    layout = json.loads(lxml.html.fromstring(dom.stdout).body.text)
    assert (layout['overflow'], layout['decoded'], layout['name']) == (
        0,
        len(page.xpath('//img')),
        MARKUP,
    )
    assert len(layout['charts']) == 6 and min(layout['charts']) > 280
    assert (
        len(layout['lines']) == len(page.xpath('//*[@class="chart"]//polyline'))
        and min(layout['lines']) > 0
    )


def test_run_directory_is_never_executed(runs, monkeypatch):
    payload = "open('executed', 'w')\n"
    with open('semi/config.dump.py', 'a') as dump:
        dump.write(f'extra = {payload}')
    Path('semi/payload.py').write_text(payload)
    monkeypatch.syspath_prepend(runs / 'semi')
    with edit_checkpoint_config('semi') as config:
        config['custom_imports'] = dict(imports=['payload'])
        config['model']['terms']['custom'] = dict(type='CustomTerm')
    assert get_gallery_images(run_report('semi'))
    with edit_checkpoint_config('semi') as config:
        config['model']['filters']['cls']['score']['type'] = 'payload.Filter'
    [omission] = run_report('semi').find_class('omission')
    assert 'payload.Filter' in get_text(omission)
    assert not Path('executed').exists()


def test_gallery_matches_training_step(runs):
    [before] = load_artifacts(open_runs(['semi']), None)
    scores = np.concatenate([image.boxes.scores for image in before.gallery])
    sides = np.concatenate([np.ptp(e.boxes.boxes.reshape(-1, 2, 2), 1) for e in before.gallery])
    with edit_checkpoint_config('semi') as config:
        score = dict(type='ScoreFilter', thr=float(np.quantile(scores, 0.4)) + 1e-6)
        size = dict(type='SizeFilter', min_side=float(np.median(sides.min(1))) + 0.01)
        loose = dict(type='ScoreFilter', thr=0.1)
        config['model']['filters'] = dict(cls=dict(score=score), reg=dict(score=loose, size=size))
    checkpoint = Checkpoint.read('semi/iter_6.pth')
    cfg = get_checkpoint_config(checkpoint)
    model = build_model(cfg.model, checkpoint.classes).eval()
    model.load_state_dict(checkpoint.weights)
    expected = []
    for image in before.gallery:
        [batch] = InferenceDataset([image.path], cfg.data.scale, 32)[[0]]['batches']
        with torch.no_grad():
            step = Step(model, {'weak': View.from_batch(batch, model.data_preprocessor)})
            cls, reg = (step.pseudo('weak', name).valid for name in ('cls', 'reg'))
        expected.append([int((cls & reg).sum()), int((cls ^ reg).sum())])
    [gallery] = run_report('semi').find_class('gallery')
    thumbnails = sorted(gallery.find_class('thumbnail'), key=lambda p: p[0].get('alt'))
    assert [
        [len(p.find_class(status)) for status in ('kept', 'partly')] for p in thumbnails
    ] == expected
    assert np.sum(expected, 0).all()
    reasons = {title for thumbnail in thumbnails for title in thumbnail.xpath('.//@title')}
    assert {'cls: kept; reg: kept', 'cls: fails score; reg: fails size'} <= reasons


def test_precision_and_recall_use_set_threshold(runs):
    val_images, detections = set_detections('semi', slice(None), displaced_rows=slice(0, None, 3))
    with edit_checkpoint_config('semi') as config:
        config['model']['filters']['cls']['score']['thr'] = 0.6
    above = detections.scores > 0.6
    correct_count = (above & (np.arange(len(detections)) % 3 > 0)).sum()
    [section] = run_report('semi').find_class('pseudo-labels')
    cells = [get_text(cell) for cell in section.xpath('.//tbody/tr')[0]]
    assert cells[-2:] == [
        f'{correct_count / above.sum():.0%}',
        f'{correct_count / len(val_images.labels):.0%}',
    ]
    assert 'cls 0.6' in get_text(section) and 'all 6 validation images' in get_text(section)


def test_gallery_renders_images_with_one_pixel_side(runs, shapes):
    shutil.copytree(shapes, 'data')
    for index, file in enumerate(sorted(Path('data/unlabeled').iterdir())):
        cv2.imwrite(str(file), np.zeros((1, 600, 3) if index % 2 else (600, 1, 3), np.uint8))
    assert len(get_gallery_images(run_report('semi', '--data-root', 'data'))) == 10


@given(st.lists(st.floats(1e-9, 1e9) | st.sampled_from([0, np.nan, np.inf]), max_size=300))
def test_chart_points_are_within_axes(values):
    chart = Chart('', [Line('', np.arange(1, len(values) + 1), np.array(values), '')])
    for line in chart.lines:
        for x, y in (map(float, pair.split(',')) for pair in chart.format_points(line).split()):
            assert chart.left <= x <= chart.right and chart.top <= y <= chart.bottom
    assert 2 <= len(chart.y_ticks) <= 7
