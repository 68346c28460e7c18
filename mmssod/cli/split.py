"""Write the labeled and unlabeled parts of a dataset's folds as files.

Training needs none of these: a config's `data.split` computes the same folds in memory. They are
for other programs and for archiving. Existing files are never replaced.

examples:
  mmssod split instances_train2017.json --percent 1 5 10 --folds 1 2 3 4 5 -o splits
  mmssod split instances_train2017.json --percent 10 --published COCO_supervision.txt -o splits
  mmssod split instances_train2017.json --coco-35k instances_val2014.json -o splits
  mmssod split instances_train2017.json --holding coco20cls --output-format list -o splits
"""

import argparse
from pathlib import Path

from mmssod.cli._options import get_command_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('path', help='an annotation file or directory')
    parser.add_argument('-o', '--output', required=True, type=Path, help='the output directory')
    parser.add_argument('--images', metavar='DIR', help='the image directory')
    for option in '--format', '--size-mismatch', '--exif':
        parser.add_argument(option, help='for an ambiguous dataset, as in `mmssod check`')
    group = parser.add_argument_group('the split (choose one)').add_mutually_exclusive_group(
        required=True
    )
    group.add_argument(
        '--percent', nargs='+', type=float, metavar='P', help='label this percentage of the images'
    )
    group.add_argument(
        '--per-class', nargs='+', type=int, metavar='N', help='label this many images per class'
    )
    group.add_argument(
        '--coco-35k', metavar='FILE', help='label the images in this instances_val2014.json'
    )
    group.add_argument(
        '--holding',
        nargs='+',
        metavar='CLASS',
        help="list as unlabeled the images with one of these classes; coco20cls is VOC's twenty",
    )
    parser.add_argument(
        '--published',
        metavar='FILE',
        help="with --percent: take Unbiased Teacher's folds from this COCO_supervision.txt",
    )
    parser.add_argument('--folds', nargs='+', type=int, metavar='FOLD', help='default: 1')
    parser.add_argument(
        '--output-format',
        choices=['coco', 'list'],
        default='coco',
        help='COCO JSON (default), or text files of image paths',
    )


def run(args: argparse.Namespace) -> None:
    from mmssod.apis.split import write_splits

    root, problem_count = write_splits(**get_command_options(args))
    if args.output_format == 'coco':
        print(f'Their file names are relative to {root}')
    if problem_count:
        print(f'`mmssod check` lists {problem_count:,} problem(s) in {args.path}.')
