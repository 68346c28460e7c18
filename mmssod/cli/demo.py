"""Train on generated shapes, with and without the unlabeled images. Needs no download.

example:
  mmssod demo --work-dir demo
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/demo'), metavar='DIR')
    parser.add_argument('--steps', type=int, help='default: as in mmssod::demo.py')


def run(args: argparse.Namespace) -> None:
    from mmssod.apis.demo import VAL_COUNT, run_demo

    metrics = run_demo(args.work_dir, args.steps)
    print(f'\nScores on {VAL_COUNT} other images:')
    for title, scores in metrics.items():
        print(f'  {title:<26} AP50 {scores["AP50"]:.3f}   AP {scores["AP"]:.3f}')
    print(
        f'Detections: {args.work_dir / "detections.png"}\n'
        f'More: mmssod report {args.work_dir / "semi"} {args.work_dir / "baseline"} -o report.html'
    )
