"""Train a config on several folds, and print their mean and standard deviation.

Fold N goes into WORK_DIR/fold_N. Repeat the command to continue: it skips the finished folds
and resumes the others from their newest checkpoints.

example:
  mmssod folds mmssod::small/combined.py --folds 1 2 3 --data-root data/VOCdevkit --processes 2
"""

import argparse
import os
import sys

from mmssod.cli._options import add_training_options, load_training_config_from_args
from mmssod.cli.table import add_ignore_option
from mmssod.errors import UserError
from mmssod.utils.validation import validate_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_options(parser)
    parser.add_argument(
        '--folds', nargs='+', type=int, default=[1, 2, 3, 4, 5], metavar='N', help='default: 1 to 5'
    )
    parser.add_argument(
        '--processes',
        type=int,
        default=1,
        metavar='N',
        help='train each fold on this many GPUs of this machine, or CPU processes without any',
    )
    add_ignore_option(parser)


def _build_torchrun_command(args: argparse.Namespace) -> list[str]:
    """Return the argv that runs this command under torchrun."""
    option_values = {
        'work-dir': [args.work_dir],
        'data-root': [args.data_root],
        'cfg-options': args.cfg_options,
        'ignore': args.ignore,
    }
    return [
        *(sys.executable, '-m', 'mmssod.cli._torchrun', '--standalone', '--local-addr=127.0.0.1'),
        *(f'--nproc-per-node={args.processes}', '-m', 'mmssod', 'folds', args.config),
        *('--launcher=pytorch', '--folds', *map(str, args.folds)),
        *(f'--{flag}' for flag in ('amp', 'baseline') if getattr(args, flag)),
        *(f'--{name}={value}' for name in option_values for value in option_values[name] if value),
    ]


def run(args: argparse.Namespace) -> None:
    if any(option.startswith('data.fold=') for option in args.cfg_options):
        raise UserError('--folds sets data.fold: remove it from --cfg-options.')
    if validate_number('--processes', args.processes, 1) > 1:
        if args.launcher != 'none' or 'RANK' in os.environ:
            raise UserError('A launcher has started the processes already: remove --processes.')
        # Replace this process, so that a scheduler's signal reaches the ranks.
        os.execv(sys.executable, _build_torchrun_command(args))

    from mmssod.apis.cross_validation import run_folds

    cfg = load_training_config_from_args(args)
    if table := run_folds(cfg, args.folds, args.launcher, args.ignore):
        print(table)
