"""Rank a run's probably missing, wrong-class and loose annotations, with a crop of each.

It checks the labeled and validation images, and changes no label. The evidence comes from models
that were fitted without the image in question, and from the run's own detections.

example:
  mmssod audit run -o audit/
"""

import argparse

from mmssod.cli._curation_options import add_curation_options
from mmssod.cli._options import get_command_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_curation_options(parser)
    add_argument = parser.add_argument
    add_argument('-o', '--output', default='audit', metavar='DIR', help='default: audit')
    add_argument(
        '-n',
        '--count',
        type=int,
        metavar='N',
        help='findings to write; default: a tenth of the boxes, from 20 to 1,000',
    )


def run(args: argparse.Namespace) -> None:
    from mmssod.apis.audit import audit_labels

    print(audit_labels(**get_command_options(args)))
