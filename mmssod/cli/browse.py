"""Save a config's augmented views (labeled, weak, strong) with their boxes.

Every view is applied to random labeled images, or to their tiles if the config has data.tiling.

example:
  mmssod browse my.py -o views/ -n 16
"""

import argparse
from pathlib import Path

from mmssod.cli._config_options import add_config_options, load_config_with_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_options(parser)
    parser.add_argument(
        '-o', '--output', type=Path, default='views', metavar='DIR', help='default: %(default)s'
    )
    parser.add_argument(
        '-n', '--count', type=int, default=8, help='the number of images; default: %(default)s'
    )
    parser.add_argument('--seed', type=int, default=0, help='of the images and the augmentation')
    parser.add_argument('--force', action='store_true', help='replace existing files')


def run(args: argparse.Namespace) -> None:
    from mmssod.apis.browse import save_views

    cfg = load_config_with_overrides(args)
    paths = save_views(cfg, args.output.expanduser(), args.count, args.seed, args.force)
    print(f'Wrote {len(paths)} views to {args.output}')
