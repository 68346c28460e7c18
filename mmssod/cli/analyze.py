"""Draw uncertainty against true IoU, AP curves, or models' detections side by side.

examples:
  mmssod analyze uncertainty run -o uncertainty.png
  mmssod analyze curves baseline run -o curves.png
  mmssod analyze compare baseline run -o compare.png
"""

import argparse
import json
import sys
from typing import Any

from mmssod.cli._options import get_command_options
from mmssod.cli.table import add_ignore_option

CHECKPOINT_HELP = 'a checkpoint, or a run directory for its best one'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest='figure', required=True, metavar='FIGURE')

    def add_figure_parser(
        name: str, description: str, example: str, model: str
    ) -> argparse.ArgumentParser:
        epilog = f'example: mmssod analyze {name} {example}'
        figure = subparsers.add_parser(
            name, help=description, description=description, epilog=epilog
        )
        figure.add_argument('-o', '--output', default=f'{name}.png', help='default: %(default)s')
        figure.add_argument('--model', choices=['teacher', 'student'], help=f'default: {model}')
        return figure

    default_model = 'the one that each run reports'
    uncertainty = add_figure_parser(
        'uncertainty',
        'Sigma, jitter and predicted IoU against the true IoU, with their rank correlations.',
        'run --min-score 0.7',
        'teacher',
    )
    uncertainty.add_argument('checkpoint', help=CHECKPOINT_HELP)
    uncertainty.add_argument('--count', type=int, help='number of validation images; default: all')

    curves = add_figure_parser(
        'curves', 'Validation AP against the step.', 'baseline run', default_model
    )
    curves.add_argument(
        'runs', nargs='+', metavar='RUN', help='a run directory, or a parent of several'
    )
    curves.add_argument('--metric', choices=['AP', 'AP50', 'AP75'], default='AP')
    curves.add_argument('--evaluator', help='its name; default: the first that all runs have')
    add_ignore_option(curves)

    compare = add_figure_parser(
        'compare', "Models' detections side by side.", 'baseline run', default_model
    )
    compare.add_argument('checkpoints', nargs='+', metavar='CHECKPOINT', help=CHECKPOINT_HELP)
    compare.add_argument(
        '--images', help="an image, a directory or a list; default: the first's validation images"
    )
    compare.add_argument('--count', type=int, default=6, help='number of images; default: 6')

    for figure in (uncertainty, compare):
        figure.add_argument(
            '--min-score',
            type=float,
            default=0.3,
            help='omit boxes with a lower score; default: 0.3',
        )
        figure.add_argument('--data-root', metavar='DIR', help="overrides the config's data.root")
        figure.add_argument('--config', help='use this config, not the one in the checkpoint')


def run(args: argparse.Namespace) -> None:
    from mmssod.apis.analyze import plot_comparison, plot_curves, plot_uncertainty

    functions: dict[str, Any] = dict(
        uncertainty=plot_uncertainty, curves=plot_curves, compare=plot_comparison
    )
    if result := functions[args.figure](**get_command_options(args, 'figure')):
        print(json.dumps(result, indent=2))
    print(f'Wrote {args.output}', file=sys.stderr)
