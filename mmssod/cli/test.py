"""Evaluate a run on its validation images or on a dataset, and print a table per class.

The scores are written to RUN/test, unless --work-dir or a config names another directory.

examples:
  mmssod test run
  mmssod test run test_export/ --tta --out predictions.pkl
  mmssod test my.py run/iter_1500.pth --models both --work-dir scores
"""

import argparse
from pathlib import Path

from mmssod.cli._options import (
    READER_OPTIONS,
    add_launch_options,
    add_reader_options,
    load_config_from_args,
)
from mmssod.errors import UserError

CONFIG_SUFFIXES = ('.py', '.json', '.yaml', '.yml')
RUN_ONLY_OPTIONS = ('models', 'tta', 'out', 'show_dir', 'benchmark', 'cfg_options', 'data_root')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = '%(prog)s RUN [DATASET] [options]\n       %(prog)s CONFIG RUN [options]'
    parser.add_argument(
        'source',
        metavar='RUN',
        help='a run directory (its best checkpoint), a checkpoint or an export',
    )
    parser.add_argument(
        'dataset',
        nargs='?',
        metavar='DATASET',
        help="annotations in any format; default: the run's validation images",
    )
    parser.add_argument(
        '--config',
        metavar='FILE',
        help='an mmssod config, for an external checkpoint or custom modules',
    )
    parser.add_argument(
        '--split',
        choices=['test', 'val', 'train'],
        help='the part of DATASET; default: the first of these that it has',
    )
    parser.add_argument(
        '--models',
        choices=['teacher', 'student', 'both'],
        help='the models to evaluate; default: model.semi_test_cfg.predict_on',
    )
    parser.add_argument(
        '--tta', action='store_true', help='also detect on mirrored images, and merge by NMS'
    )
    parser.add_argument(
        '--out', metavar='FILE', help="write the predictions to a .pkl file in MMDetection's format"
    )
    parser.add_argument(
        '--show-dir', metavar='DIR', help='draw the boxes into this subdirectory of --work-dir'
    )
    parser.add_argument(
        '--benchmark',
        action='store_true',
        help='also report throughput, latency and peak memory',
    )
    add_launch_options(parser)
    add_reader_options(parser)


def run(args: argparse.Namespace) -> None:
    if args.source.endswith(CONFIG_SUFFIXES):
        if args.dataset is None or args.config:
            args.report_usage_error(f'expected CONFIG RUN or RUN [DATASET], not {args.source}')
        args.config, args.source, args.dataset = args.source, args.dataset, None
    elif args.dataset and args.dataset.endswith('.py'):
        args.report_usage_error(f'{args.dataset} is a config: put it first, or after --config')
    if args.out and (Path(args.out).suffix not in ('.pkl', '.pickle') or Path(args.out).is_dir()):
        raise UserError(
            f'--out must be a .pkl file, not {args.out}. For COCO JSON, use mmssod predict.'
        )

    from mmssod.apis import evaluate
    from mmssod.config.overrides import parse_options

    reader_options = {name: getattr(args, name) for name in READER_OPTIONS}
    if not args.config and evaluate.is_export(args.source):
        for name in (name for name in RUN_ONLY_OPTIONS if getattr(args, name)):
            raise UserError(
                f'--{name.replace("_", "-")} does not apply to the export {args.source}: omit it, '
                'or give the run directory.'
            )
        evaluate.evaluate_export(
            args.source, args.dataset, args.work_dir, split=args.split, **reader_options
        )
        return
    options = parse_options(args.cfg_options)
    if args.config:
        cfg = load_config_from_args(args, '/test')
        evaluate.inherit_input_size(cfg, args.source, options)
    else:
        cfg = evaluate.load_stored_config(args.source, options, args.data_root)
    if args.dataset or not args.config:
        default = evaluate.get_default_output_directory(args.source, args.dataset)
        cfg.work_dir = args.work_dir or options.get('work_dir') or str(default)
    cfg.test_cfg = {
        'models': args.models or cfg.get('test_cfg', {}).get('models'),
        **{name: getattr(args, name) for name in ('show_dir', 'benchmark', 'out', 'tta')},
    }
    evaluate.evaluate_detector(
        cfg, args.source, args.launcher, args.dataset, args.split, **reader_options
    )
