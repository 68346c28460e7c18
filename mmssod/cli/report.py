"""Write one HTML page that summarizes a run and its gain from the unlabeled images.

Pass the run's baseline too (mmssod train --baseline), in any order, to measure the gain.
Pass several labeling rounds, oldest first, to compare each with the one before.

examples:
  mmssod report round1 round2
  mmssod report run run_baseline -o report.html
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('runs', nargs='+', metavar='RUN', help='the --work-dir of a training run')
    parser.add_argument(
        '-o', '--output', default='report.html', metavar='FILE', help='default: report.html'
    )
    parser.add_argument('--data-root', metavar='DIR', help="overrides the runs' data.root")


def run(args: argparse.Namespace) -> None:
    from mmssod.report import write_report

    print(write_report(args.runs, args.output, args.data_root))
    print(f'Wrote {args.output}')
