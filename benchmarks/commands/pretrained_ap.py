"""Measure the AP of a COCO-trained checkpoint as `init --weights` reads it, without training.

    python -m benchmarks pretrained-ap --data-root data/coco-tiny

With --reference, the DETR is also run by Transformers, with its own preprocessing, on the same
images. pycocotools scores both.
"""

import argparse
import contextlib
import io
from pathlib import Path
from typing import Any

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmssod.apis.config_generation.weights import read_initial_weights
from mmssod.data.images import read_image
from mmssod.engine.checkpoint.class_layers import find_source_classes
from mmssod.engine.checkpoint.loading import load_for_inference
from mmssod.engine.inference import detect_arrays


def detect_with_mmssod(source: str, paths: list[Path], categories: list[dict]) -> list[tuple]:
    """Return the (boxes, scores, category IDs) of each image."""
    weights = read_initial_weights(source)
    classes = weights.checkpoint.classes
    cfg = dict(model=dict(type='TeacherStudent', detector=weights.detector), data={})
    model = load_for_inference(weights.checkpoint, cfg, classes)
    indices = find_source_classes(classes, [category['name'] for category in categories])
    results = []
    for path in paths:
        [detections] = detect_arrays(
            model, weights.data['scale'], 'teacher', [read_image(str(path))]
        )
        category_ids = [categories[indices[label]]['id'] for label in detections.labels]
        results.append((detections.boxes.tolist(), detections.scores.tolist(), category_ids))
    return results


@torch.no_grad()
def detect_with_transformers(source: str, paths: list[Path]) -> list[tuple]:
    """As `detect_with_mmssod`. The labels of Transformers' DETR are COCO's category IDs."""
    from transformers import DetrForObjectDetection, DetrImageProcessor

    model = DetrForObjectDetection.from_pretrained(source.removeprefix('hf://')).eval()
    processor, results = DetrImageProcessor(), []
    for path in paths:
        image = read_image(str(path))[..., ::-1].copy()
        outputs = model(**processor(images=image, return_tensors='pt'))
        [detections] = processor.post_process_object_detection(outputs, 0, [image.shape[:2]])
        results.append(tuple(detections[key].tolist() for key in ('boxes', 'scores', 'labels')))
    return results


def format_scores(coco: COCO, image_ids: list[int], results: list[tuple]) -> str:
    rows: list[dict[str, Any]] = [
        dict(image_id=image_id, bbox=[x1, y1, x2 - x1, y2 - y1], score=score, category_id=category)
        for image_id, result in zip(image_ids, results)
        for (x1, y1, x2, y2), score, category in zip(*result)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(coco, coco.loadRes(rows), 'bbox')
        evaluation.params.imgIds = image_ids
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return f'AP {100 * evaluation.stats[0]:.1f}, AP50 {100 * evaluation.stats[1]:.1f}'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--data-root', type=Path, required=True, help='in the layout of COCO')
    parser.add_argument('--weights', default='hf://facebook/detr-resnet-50')
    parser.add_argument('--split', default='val2017')
    parser.add_argument('--count', type=int, help='number of images; default: all')
    parser.add_argument('--reference', action='store_true', help='also run Transformers')


def run_benchmark(args: argparse.Namespace) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(args.data_root / f'annotations/instances_{args.split}.json')
    coco.dataset.setdefault('info', {})  # `loadRes` copies it.
    image_ids = sorted(coco.imgs)[: args.count]
    paths = [args.data_root / args.split / coco.imgs[key]['file_name'] for key in image_ids]
    print(f'{args.weights}, {len(paths)} images of {args.split}')
    results = detect_with_mmssod(args.weights, paths, coco.dataset['categories'])
    print(f'mmssod        {format_scores(coco, image_ids, results)}', flush=True)
    if args.reference:
        results = detect_with_transformers(args.weights, paths)
        print(f'transformers  {format_scores(coco, image_ids, results)}')
