"""Command-line options that several commands share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmssod.cli._config_options import (
    add_config_argument,
    add_override_options,
    load_config_with_overrides,
)

if TYPE_CHECKING:
    from mmengine.config import Config

READER_OPTIONS = ('images', 'format', 'size_mismatch', 'exif')


def add_run_options(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    add_launch_options(parser)


def add_launch_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--work-dir', metavar='DIR', help='default: work_dirs/CONFIG_NAME')
    add_override_options(parser)
    parser.add_argument(
        '--launcher',
        choices=['none', 'pytorch', 'slurm'],
        default='none',
        help='the job launcher; the scripts in tools/ set it',
    )
    parser.add_argument('--local_rank', '--local-rank', type=int, help=argparse.SUPPRESS)


def load_config_from_args(args: argparse.Namespace, work_dir_suffix: str = '') -> 'Config':
    """Load the config and apply the options. `work_dir_suffix` extends the default `work_dir`."""
    cfg = load_config_with_overrides(args)
    default = cfg.get('work_dir') or Path('work_dirs', Path(cfg.filename).stem)
    cfg.work_dir = args.work_dir or f'{Path(str(default)).expanduser()}{work_dir_suffix}'
    return cfg


def add_training_options(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)
    parser.add_argument('--amp', action='store_true', help='train in mixed precision')
    parser.add_argument(
        '--baseline',
        action='store_true',
        help='train the matched supervised run: the same labels, views, steps and EMA',
    )


def load_training_config_from_args(args: argparse.Namespace) -> 'Config':
    from mmssod.config.baseline import convert_to_baseline

    cfg = load_config_from_args(args, '_baseline' if args.baseline else '')
    if args.baseline:
        convert_to_baseline(cfg)
    if args.amp:
        cfg.optim_wrapper.type = 'AmpOptimWrapper'
    return cfg


def add_detector_options(parser: argparse.ArgumentParser) -> None:
    # Not `run`, which holds the command's function.
    parser.add_argument(
        'source',
        metavar='RUN',
        help='a run directory (its best checkpoint), a checkpoint or an export',
    )
    parser.add_argument(
        '--config',
        metavar='FILE',
        help='an mmssod or MMDetection config, for an external checkpoint or custom modules',
    )
    parser.add_argument(
        '--model', choices=['teacher', 'student'], help='default: model.semi_test_cfg.predict_on'
    )


def get_command_options(args: argparse.Namespace, *excluded: str) -> dict[str, Any]:
    """Return the parsed options as keyword arguments, without `excluded` and the dispatch keys."""
    excluded += ('command', 'run', 'report_usage_error')
    return {name: value for name, value in vars(args).items() if name not in excluded}


def add_reader_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group('for an ambiguous annotation dataset')
    group.add_argument('--images', metavar='DIR', help='the image directory')
    group.add_argument(
        '--format',
        choices=['coco', 'voc', 'yolo', 'cvat', 'labelme', 'label-studio'],
        help='the annotation format to read',
    )
    group.add_argument(
        '--size-mismatch',
        choices=['scale', 'keep'],
        help='how to treat the boxes of an image whose size differs from the declared size',
    )
    group.add_argument(
        '--exif',
        choices=['applied', 'ignored'],
        help="how the annotation tool treated the images' EXIF orientation",
    )
    return group
