"""The training workload of the speed benchmarks, as equivalent mmssod and MMDetection configs."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from mmengine.config import Config
from mmengine.logging import MMLogger

from mmssod.compat.configs import get_config_directory
from mmssod.config.load import load_config
from mmssod.data.load import load_data
from mmssod.datasets import BatchPlan, ViewDataset
from mmssod.datasets.views import Views
from mmssod.engine.checkpoint.loading import build_model
from mmssod.models import View

SOFT_TEACHER_CONFIG = 'soft_teacher/soft-teacher_faster-rcnn_r50_coco-10p.py'
UNBIASED_TEACHER_CONFIG = 'unbiased_teacher/unbiased-teacher_faster-rcnn_r50_coco-10p.py'
MMDET_CONFIG = 'soft_teacher/soft-teacher_faster-rcnn_r50-caffe_fpn_180k_semi-0.1-coco.py'
ANNOTATION_FILE = 'annotations/instances_{}2017.json'
# The target number of boxes per image above each field of `ScoreThresholds`.
TARGET_BOX_COUNTS = (9, 8, 5)
# Without this cap, an untrained teacher predicts 100 boxes on a few images and none on the rest.
MAX_BOXES_PER_IMAGE = 10
CALIBRATION_IMAGE_COUNT = 32
COCO_IMAGE_SIZES = [(640, 480)] * 4 + [(640, 427)] * 3 + [(480, 640), (427, 640), (500, 375)]


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument('--data-root', type=Path, help='COCO 2017 layout; 80 images are enough')
    source.add_argument(
        '--generate', action='store_true', help='use synthetic images and random weights (offline)'
    )
    parser.add_argument(
        '--detector',
        default='r50',
        choices=['r50', 'r18', 'small'],
        help='Faster R-CNN with ResNet-50 or ResNet-18, or the detector of configs/small',
    )
    parser.add_argument(
        '--batch',
        type=int,
        nargs=2,
        default=[1, 4],
        metavar=('LABELED', 'UNLABELED'),
        help='images per batch (default: 1 4)',
    )
    parser.add_argument(
        '--scale', type=float, help='image scale factor (default: 0.5 on a CPU, 1 on a GPU)'
    )
    parser.add_argument('--amp', action='store_true', help='use bfloat16 in both implementations')


def generate_coco(root: Path, image_count: int = 80) -> None:
    """Write smooth noise images with COCO's image sizes and classes, and seven boxes per image."""
    rng = np.random.default_rng(0)
    (root / 'annotations').mkdir(parents=True)
    from mmdet.datasets import CocoDataset

    class_names = CocoDataset.METAINFO['classes']
    categories = [dict(id=index, name=name) for index, name in enumerate(class_names, 1)]
    for split in ('train', 'val'):
        (root / f'{split}2017').mkdir()
        images, annotations = [], []
        for index in range(image_count):
            width, height = COCO_IMAGE_SIZES[rng.integers(len(COCO_IMAGE_SIZES))]
            pixels = cv2.resize(
                rng.integers(256, size=(60, 80, 3), dtype=np.uint8), (width, height)
            )
            cv2.imwrite(str(root / f'{split}2017' / f'{index}.jpg'), pixels)
            images.append(dict(id=index, file_name=f'{index}.jpg', width=width, height=height))
            for x, y, w, h in (
                rng.uniform(0.03, 0.5, (7, 4)) * [width, height, width, height]
            ).tolist():
                box = dict(bbox=[x, y, w, h], area=w * h, category_id=int(rng.integers(80)) + 1)
                annotations.append(dict(box, id=len(annotations) + 1, image_id=index, iscrowd=0))
        coco = dict(images=images, annotations=annotations, categories=categories)
        (root / ANNOTATION_FILE.format(split)).write_text(json.dumps(coco))


class ScoreThresholds(NamedTuple):
    detection: float  # the detector's `score_thr`
    candidate: float  # for the regression filters' input
    pseudo_box: float  # for the classification targets


@dataclass
class Workload:
    data_root: Path
    temp_directory: Path
    detector: str
    source_ratio: tuple[int, int]  # labeled and unlabeled images per batch
    scale: float
    amp: bool
    is_pretrained: bool
    thresholds: ScoreThresholds = ScoreThresholds(0.0, 0.0, 0.0)  # noqa: RUF009  (immutable)
    # An untrained head does not correct jittered boxes, so half the candidates pass this value.
    jitter_threshold: float = 0.057

    @property
    def checkpoint_path(self) -> Path:
        return self.temp_directory / 'detector.pth'

    @property
    def batch_size(self) -> int:
        return sum(self.source_ratio)

    @property
    def num_workers(self) -> int:
        """Zero on a CPU, where loader workers would compete with the training step for cores."""
        return 5 if torch.cuda.is_available() else 0

    def scale_size(self, *size: int) -> tuple[int, ...]:
        return tuple(round(length * self.scale) for length in size)

    def make_mmssod_config(self, config_name: str = SOFT_TEACHER_CONFIG) -> Config:
        """Return the shipped config `config_name`, adapted to this workload."""
        cfg = load_config(get_config_directory() / config_name, data_root=self.data_root)
        cfg.update(work_dir=str(self.temp_directory / 'mmssod'), log_level='ERROR')
        cfg.load_from = str(self.checkpoint_path)
        cfg.data.update(scale=self.scale_size(1333, 800), split=None)
        cfg.data.unlabeled = dict(all=cfg.data.labeled)
        cfg.model.burn_in = 0
        if self.detector == 'small':
            small_cfg = load_config(f'mmssod::small/{Path(config_name).parent}.py')
            cfg.model.detector = small_cfg.model.detector
        detector = cfg.model.detector
        if self.detector == 'r18':
            detector.backbone.depth, detector.neck.in_channels = 18, [64, 128, 256, 512]
            detector.backbone.init_cfg.checkpoint = 'hf://timm/resnet18.tv_in1k'
        if not self.is_pretrained:
            detector.backbone.init_cfg = None
        thresholds = self.thresholds
        detector.test_cfg.rcnn.max_per_img = MAX_BOXES_PER_IMAGE
        detector.test_cfg.rcnn.score_thr = thresholds.detection
        for name, filters in (cfg.model.get('filters') or {}).items():
            filters.score.thr = thresholds.pseudo_box if name == 'cls' else thresholds.candidate
            if filters.get('jitter'):
                filters.jitter.thr = self.jitter_threshold
        cfg.train_dataloader.update(batch_size=self.batch_size, num_workers=self.num_workers)
        cfg.train_dataloader.sampler.source_ratio = self.source_ratio
        self._configure_optimizer(cfg)
        return cfg

    def make_mmdet_config(self) -> Config:
        """Return MMDetection's SoftTeacher config with the same detector, data and thresholds."""
        cfg = Config.fromfile(get_config_directory('mmdet') / MMDET_CONFIG)
        work_dir = str(self.temp_directory / 'mmdetection')
        cfg.update(work_dir=work_dir, log_level='ERROR', randomness=dict(seed=0))
        cfg.model.detector = detector = self.make_mmssod_config().model.detector
        detector.backbone.init_cfg, detector.roi_head.bbox_head.num_classes = None, 80
        cfg.model.data_preprocessor.data_preprocessor = detector.data_preprocessor
        cfg.model.semi_train_cfg.update(
            pseudo_label_initial_score_thr=self.thresholds.candidate,
            rpn_pseudo_thr=self.thresholds.pseudo_box,
            cls_pseudo_thr=self.thresholds.pseudo_box,
            reg_pseudo_thr=self.jitter_threshold,
        )
        loader = cfg.train_dataloader
        loader.update(batch_size=self.batch_size, num_workers=self.num_workers)
        loader.update(persistent_workers=self.num_workers > 0, pin_memory=torch.cuda.is_available())
        loader.sampler.update(batch_size=self.batch_size, source_ratio=list(self.source_ratio))
        for dataset in loader.dataset.datasets:
            dataset.update(data_root=str(self.data_root), ann_file=ANNOTATION_FILE.format('train'))
            dataset.data_prefix = dict(img='train2017/')
        labeled, unlabeled = (dataset.pipeline for dataset in loader.dataset.datasets)
        for resize in (labeled[2], unlabeled[2].unsup_teacher[0], unlabeled[2].unsup_student[0]):
            resize.scale = [self.scale_size(1333, 400), self.scale_size(1333, 1200)]
        cfg.test_dataloader.dataset.data_root = str(self.data_root)
        cfg.test_dataloader.dataset.pipeline[1].scale = self.scale_size(1333, 800)
        cfg.test_evaluator.ann_file = str(self.data_root / ANNOTATION_FILE.format('val'))
        cfg.update(val_dataloader=None, val_cfg=None, val_evaluator=None)
        self._configure_optimizer(cfg)
        return cfg

    def _configure_optimizer(self, cfg: Config) -> None:
        # A learning rate of 0 costs the same, and keeps the calibrated number of pseudo boxes.
        cfg.optim_wrapper.optimizer.lr = 0.0
        if self.amp:
            cfg.optim_wrapper.update(type='AmpOptimWrapper', dtype='bfloat16')

    def calibrate_thresholds(self) -> None:
        """Save the initial weights to `checkpoint_path`, and set `thresholds` for them.

        No prediction of an untrained teacher passes the config's thresholds, which would skip much
        of the computation. They are lowered until `TARGET_BOX_COUNTS` boxes per image pass.
        """
        MMLogger.get_current_instance().setLevel('WARNING')  # `init_weights` logs every parameter.
        cfg = self.make_mmssod_config()
        data = load_data(cfg.data)
        torch.manual_seed(0)
        model = build_model(cfg.model, data.classes)
        model.init_weights()
        meta = dict(dataset_meta=dict(classes=data.classes))
        torch.save(dict(state_dict=model.student.state_dict(), meta=meta), self.checkpoint_path)
        model.to('cuda' if torch.cuda.is_available() else 'cpu').eval()
        dataset, scores = ViewDataset(data, Views(cfg.views, ['weak']), cfg.data.scale), []
        for index in range(CALIBRATION_IMAGE_COUNT):
            batch = dataset[
                BatchPlan(0, True, (1, index, 0), [], [index * 5 // 2 % len(data.unlabeled)])
            ]
            view = View.from_batch(batch['views']['weak'], model.data_preprocessor)
            scores.append(model.detect(view).scores.flatten())
        sorted_scores = torch.cat(scores).sort(descending=True).values
        self.thresholds = ScoreThresholds(
            *(float(sorted_scores[count * CALIBRATION_IMAGE_COUNT]) for count in TARGET_BOX_COUNTS)
        )


@contextmanager
def create_workload(args: argparse.Namespace) -> Iterator[Workload]:
    """Yield the uncalibrated workload for the options of `add_workload_arguments`."""
    with tempfile.TemporaryDirectory() as temp_directory:
        data_root = Path(temp_directory, 'coco') if args.generate else args.data_root.resolve()
        if args.generate:
            generate_coco(data_root)
        yield Workload(
            data_root,
            Path(temp_directory),
            args.detector,
            source_ratio=tuple(args.batch),
            scale=args.scale or (1.0 if torch.cuda.is_available() else 0.5),
            amp=args.amp,
            is_pretrained=not args.generate,
        )
