"""Print a config, merged with its bases and overrides.

The output is itself a config.

example:
  mmssod config my.py --cfg-options train_cfg.max_iters=100 > merged.py
"""

import argparse

from mmssod.cli._config_options import add_config_options, load_config_with_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_options(parser)
    parser.add_argument('--baseline', action='store_true', help='print the matched supervised run')


def run(args: argparse.Namespace) -> None:
    from mmssod.config.baseline import convert_to_baseline
    from mmssod.engine.checkpoint.resume import format_config_source

    cfg = load_config_with_overrides(args)
    if args.baseline:
        convert_to_baseline(cfg)
    print(format_config_source(cfg), end='')
