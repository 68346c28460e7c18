"""Train a detector, then evaluate it.

example:
  mmssod train mmssod::small/combined.py --data-root data/VOCdevkit --work-dir run
"""

import argparse
import os
import shlex

from mmssod.cli._options import add_training_options, load_training_config_from_args
from mmssod.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_options(parser)
    parser.add_argument(
        '--resume',
        nargs='?',
        const='auto',
        metavar='CHECKPOINT',
        help='resume from this checkpoint, or from the newest one in --work-dir',
    )
    parser.add_argument(
        '--auto-scale-lr',
        action='store_true',
        help='scale the learning rate by the batch size over auto_scale_lr.base_batch_size',
    )


def run(args: argparse.Namespace) -> None:
    from mmssod.apis.train import train_detector

    cfg = load_training_config_from_args(args)
    if args.auto_scale_lr:
        if not cfg.get('auto_scale_lr', {}).get('base_batch_size'):
            raise UserError('--auto-scale-lr needs auto_scale_lr.base_batch_size: set it.')
        cfg.auto_scale_lr.enable = True
    if args.resume:
        cfg.resume = args.resume == 'auto' or args.resume
    train_detector(cfg, args.launcher)
    if os.environ.get('RANK', '0') == '0':
        print(f'Next: mmssod report {shlex.quote(str(cfg.work_dir))} -o report.html')
