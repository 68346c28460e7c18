"""Time `tools/test.py` of MMDetection and of mmssod from start to exit, and compare their AP.

    python -m benchmarks eval-time --data-root data/coco

An untrained detector has AP 0 on the real annotations, where any two evaluators agree. The ground
truth is therefore its own top detections, randomly shrunk. The last output line is JSON.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks import REPOSITORY_ROOT
from benchmarks.profiling import Timer
from benchmarks.speed.workload import ANNOTATION_FILE, add_workload_arguments, create_workload
from mmssod.compat.configs import get_config_directory
from mmssod.data.load import load_data

GT_BOXES_PER_IMAGE = 7
AP_TOLERANCE = 0.002
# Runs MMDetection's script after registering the mmcv ops that it imports.
MMDET_LAUNCHER = (
    'import mmssod.compat, runpy, sys; runpy.run_path(sys.argv.pop(1), run_name="__main__")'
)


def time_python_process(*arguments: object) -> tuple[float, str]:
    """Run Python with `arguments`, and return its wall time in seconds and its standard output."""
    command = [sys.executable, *map(str, arguments)]
    with Timer() as timer:
        output = subprocess.check_output(command, text=True, cwd=REPOSITORY_ROOT)
    return timer.total_seconds, output


def write_ground_truth(path: Path, coco: dict, image_ids: np.ndarray, detections: dict) -> None:
    """Write `coco` with the highest-scoring `detections`, randomly shrunk, as its annotations."""
    rng, annotations = np.random.default_rng(0), []
    category_ids = sorted(category['id'] for category in coco['categories'])
    for index in np.argsort(-detections['scores'])[: GT_BOXES_PER_IMAGE * len(image_ids)]:
        x1, y1, x2, y2 = detections['boxes'][index].tolist()
        width, height = ((x2 - x1, y2 - y1) * rng.uniform(0.75, 1, 2)).tolist()
        box = dict(bbox=[x1, y1, width, height], area=width * height, iscrowd=0)
        ids = dict(image_id=int(image_ids[detections['images'][index]]), id=len(annotations) + 1)
        annotations.append(dict(box, **ids, category_id=category_ids[detections['labels'][index]]))
    path.write_text(json.dumps({**coco, 'annotations': annotations}))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    parser.add_argument('--images', type=int, default=80, help='number of validation images')


def run_benchmark(args: argparse.Namespace) -> None:
    with create_workload(args) as workload:
        workload.calibrate_thresholds()
        directory, checkpoint_path = workload.temp_directory, workload.checkpoint_path
        coco = json.loads((workload.data_root / ANNOTATION_FILE.format('val')).read_text())
        coco['images'] = coco['images'][: args.images]
        image_ids = {image['id'] for image in coco['images']}
        coco['annotations'] = [box for box in coco['annotations'] if box['image_id'] in image_ids]
        annotation_path = directory / 'ground_truth.json'
        annotation_path.write_text(json.dumps(coco))

        mmssod_cfg, mmdet_cfg = workload.make_mmssod_config(), workload.make_mmdet_config()
        mmssod_cfg.data.val.path = mmdet_cfg.test_evaluator.ann_file = str(annotation_path)
        mmdet_cfg.test_dataloader.dataset.ann_file = str(annotation_path)
        mmdet_cfg.update(log_level='INFO', randomness=dict(seed=None))
        for cfg in (mmssod_cfg, mmdet_cfg):
            cfg.model.detector.test_cfg.rcnn.max_per_img = 100
        mmssod_cfg.dump(mmssod_config_path := directory / 'mmssod_config.py')
        mmdet_cfg.dump(mmdet_config_path := directory / 'mmdet_config.py')
        checkpoint = torch.load(checkpoint_path)
        checkpoint['state_dict'] = {
            f'{prefix}.{key}': value
            for prefix in ('student', 'teacher')
            for key, value in checkpoint['state_dict'].items()
        }
        torch.save(checkpoint, checkpoint_path)

        command = ['tools/test.py', mmssod_config_path, checkpoint_path, '--work-dir', directory]
        time_python_process(*command)
        detections = dict(np.load(directory / 'detections.npz'))
        val_ids = load_data(mmssod_cfg.data, ['val']).val.ids
        write_ground_truth(annotation_path, coco, val_ids, detections)
        mmssod_seconds, _ = time_python_process(*command)
        mmdet_script = get_config_directory('mmdet').parent / 'tools' / 'test.py'
        mmdet_seconds, log = time_python_process(
            '-c', MMDET_LAUNCHER, mmdet_script, mmdet_config_path, checkpoint_path
        )
        metrics = json.loads((directory / 'metrics.json').read_text())
    mmdet_ap, mmdet_ap50 = (
        float(re.findall(rf'coco/bbox_{key}: ([\d.]+)', log)[-1]) for key in ('mAP', 'mAP_50')
    )
    summary = {
        'speedup': round(mmdet_seconds / mmssod_seconds, 2),
        'images': len(image_ids),
        'stock': dict(seconds=round(mmdet_seconds, 1), AP=mmdet_ap, AP50=mmdet_ap50),
        'ours': dict(
            seconds=round(mmssod_seconds, 1),
            **{key: round(metrics[key], 3) for key in ('AP', 'AP50')},
        ),
    }
    print(json.dumps(summary))
    if abs(mmdet_ap - metrics['AP']) > AP_TOLERANCE or not mmdet_ap:
        sys.exit(
            f'Expected nonzero APs within {AP_TOLERANCE} of each other, but got {mmdet_ap} from '
            f'MMDetection and {metrics["AP"]:.3f} from mmssod.'
        )
