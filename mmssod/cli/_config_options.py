"""The command-line options that select a config and override its entries."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mmengine.config import Config


def add_config_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'config', help='a config file, or a packaged one such as mmssod::small/combined.py'
    )


def add_config_options(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    add_override_options(parser)


def add_override_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--data-root', metavar='DIR', help="overrides the config's data.root")
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action='extend',
        default=[],
        metavar='KEY=VALUE',
        help='override config entries, such as train_cfg.max_iters=100 or data.scale="(640,480)"',
    )


def load_config_with_overrides(args: argparse.Namespace) -> 'Config':
    from mmssod.config.load import load_config
    from mmssod.config.overrides import parse_options

    return load_config(args.config, parse_options(args.cfg_options), args.data_root)
