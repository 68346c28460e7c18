"""The command-line options that `audit` and `select` share."""

import argparse

from mmssod.cli._options import add_detector_options


def add_curation_options(parser: argparse.ArgumentParser) -> None:
    add_detector_options(parser)
    add_argument = parser.add_argument
    add_argument('--data-root', metavar='DIR', help="overrides the run's data.root")
    add_argument(
        '--encoder',
        metavar='NAME',
        help='a timm vision transformer, or local-dir:DIR; default: DINOv2-small',
    )
    add_argument('--device', help='such as cpu or cuda:1; default: a GPU if there is one')
