"""Choose the images to label next, and write them with pre-labels for CVAT and Label Studio.

It prefers rare classes, uncertain detections and images unlike those labeled or already chosen. The
run's labeled and validation images, and near-duplicates, are skipped.

examples:
  mmssod select run photos/ -n 50 -o next/
  mmssod select run photos/ clip.mp4 -n 50 -o next2/ --exclude next/images
"""

import argparse
import sys

from mmssod.cli._curation_options import add_curation_options
from mmssod.cli._options import get_command_options

MAX_PRINTED_PROBLEMS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_curation_options(parser)
    add_argument = parser.add_argument
    add_argument(
        'images', nargs='+', metavar='PHOTOS', help='images, videos, or directories or lists'
    )
    add_argument(
        '-n', '--count', type=int, default=50, metavar='N', help='images to choose; default: 50'
    )
    add_argument('-o', '--output', default='next', metavar='DIR', help='default: next')
    add_argument(
        '--exclude',
        nargs='+',
        action='extend',
        default=[],
        metavar='PATH',
        help='more images to treat as labeled, such as an earlier selection',
    )
    add_argument(
        '--min-score', type=float, metavar='S', help="of pre-labels; default: the run's, by class"
    )


def run(args: argparse.Namespace) -> None:
    from mmssod.apis.select import select_images

    selection = select_images(**get_command_options(args))
    for problem in selection.problems[:MAX_PRINTED_PROBLEMS]:
        print(f'warning: {problem}', file=sys.stderr)
    if (remaining_count := len(selection.problems) - MAX_PRINTED_PROBLEMS) > 0:
        print(f'warning: and {remaining_count:,} more problems', file=sys.stderr)
    print(selection)
