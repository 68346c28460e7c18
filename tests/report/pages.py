"""Helpers that run `mmssod report`, and edit a run directory into the state that a test needs."""

import json
from contextlib import contextmanager
from pathlib import Path

import lxml.html
import numpy as np
import torch

from mmssod.cli import main
from mmssod.data.detections import Detections
from mmssod.data.load import load_data
from mmssod.engine.run_directory import RunDirectory
from mmssod.evaluation import CocoAP
from mmssod.evaluation.scoring import compute_scores
from mmssod.evaluation.thresholds import tune_score_thresholds


def run_report(*arguments):
    assert main(['report', *map(str, arguments), '-o', 'report.html']) == 0
    return lxml.html.fromstring(Path('report.html').read_text(encoding='utf-8'))


def get_text(element):
    return ' '.join(element.text_content().split())


def get_summary(page, index=0):
    return get_text(page.find_class('summary')[index])


def get_gallery_images(page):
    """Return the images of the pseudo-label gallery."""
    return page.xpath('//*[contains(@class, "gallery")]//img')


@contextmanager
def edit_history(run):
    directory = RunDirectory(run)
    records = directory.read_history()
    yield records
    directory.history_file.write_text(''.join(json.dumps(record) + '\n' for record in records))


@contextmanager
def edit_checkpoint_config(run):
    directory = RunDirectory(run)
    file = directory.get_checkpoint_path(directory.list_checkpoint_steps()[-1])
    content = torch.load(file)
    yield content['meta']['config']
    torch.save(content, file)


def replace_in_config_dump(run, old, new):
    file = Path(run, 'config.dump.py')
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def set_detections(run, rows, displaced_rows=slice(0)):
    """Use `rows` of the annotations as the final detections, with `displaced_rows` offset."""
    with edit_checkpoint_config(run) as config:
        val_images = load_data(config['data'], ['val']).val
    boxes = val_images.boxes.copy()
    boxes[displaced_rows] += 500
    scores = np.linspace(0.99, 0.06, len(boxes))
    detections = Detections(val_images.box_images, boxes, scores, val_images.labels)[rows]
    directory = RunDirectory(run)
    columns = {name: column for name, column in vars(detections).items() if column is not None}
    np.savez(directory.detections_file, **columns)
    metrics = json.loads(directory.metrics_file.read_text())
    [scores] = compute_scores(val_images, detections, [CocoAP()], tune_score_thresholds)
    metrics.update(scores)
    metrics['all'][0].update(scores)
    directory.metrics_file.write_text(json.dumps(metrics))
    with edit_history(run) as records:
        validations = [record for record in records if record['kind'] == 'val']
        validations[-1].update(AP=scores['AP'], all=metrics['all'])
    return val_images, detections
