"""Aggregate runs into a table of mean and standard deviation over folds.

Runs share a row if they differ only in data.fold or randomness.seed. The table is Markdown.

example:
  mmssod table work_dirs/baseline work_dirs/method --csv results.csv
"""

import argparse
from pathlib import Path


def add_ignore_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--ignore',
        nargs='+',
        action='extend',
        default=[],
        metavar='KEY',
        help='config keys in which runs may differ and still count as one experiment, such as '
        'data.root',
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'runs', nargs='+', metavar='RUN', help='a run directory, or a parent of several'
    )
    parser.add_argument('--csv', type=Path, metavar='FILE', help='also write the table as CSV')
    parser.add_argument(
        '--models',
        choices=['teacher', 'student', 'both'],
        help='the models whose metrics to show; default: the model that each run reports',
    )
    add_ignore_option(parser)


def run(args: argparse.Namespace) -> None:
    from mmssod.analysis.table import build_table, format_markdown, write_csv

    rows = build_table(args.runs, args.models, args.ignore)
    if args.csv:
        write_csv(rows, args.csv)
    print(format_markdown(rows))
