"""Report the images, boxes and problems of an annotation dataset or a config.

Reads COCO JSON, VOC XML, YOLO, CVAT XML, and labelme's and Label Studio's JSON. The problems
include duplicate boxes, one box under two classes, 1-pixel boxes, copies of an image with different
labels, and uncorrected predictions. Exits with 1 if a labeled or validation image cannot be read,
since training would then stop.

examples:
  mmssod check export/
  mmssod check batch1/ batch2.json
  mmssod check labels.json --images photos/ --json
  mmssod check my.py
"""

import argparse
import json
import sys

from mmssod.cli._options import add_reader_options, get_command_options
from mmssod.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'paths',
        nargs='+',
        metavar='PATH',
        help='annotation directories or files, or one config (.py)',
    )
    parser.add_argument('--json', action='store_true', help='print JSON and nothing else')
    add_reader_options(parser)
    parser.add_argument_group('for a config').add_argument(
        '--data-root', metavar='DIR', help='overrides its data.root'
    )


def run(args: argparse.Namespace) -> None:
    from mmssod.apis.check import check_data
    from mmssod.data.statistics import format_statistics

    summary = check_data(**get_command_options(args, 'json'))
    text = json.dumps(summary, indent=1) if args.json else format_statistics(summary)
    encoding = sys.stdout.encoding or 'utf-8'  # a Windows pipe cannot encode every class name
    print(text.encode(encoding, 'backslashreplace').decode(encoding))
    if unreadable_count := sum(
        image_count for part, image_count in summary['unreadable'].items() if part != 'unlabeled'
    ):
        raise UserError(
            f'{unreadable_count:,} of the annotated images cannot be read; restore them, remove '
            'their annotations, or set their directory with images (--images).'
        )
