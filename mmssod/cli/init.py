"""Write a config for a custom dataset.

It inherits a packaged recipe, and sets the classes, paths, image size, anchors and schedule.
Without --val or a validation part in the dataset, about a fifth of the labeled images are held out.

examples:
  mmssod init --labeled export/ --unlabeled photos/ -o my.py
  mmssod init --labeled export/ --weights hf://facebook/detr-resnet-50 -o large.py
  mmssod init --labeled round1/ round2/ --unlabeled photos/ --weights run -o round2.py
"""

import argparse
import shlex
import sys
from itertools import count
from pathlib import Path

from mmssod.cli._options import add_reader_options, get_command_options

MAX_PRINTED_PROBLEMS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        '--labeled',
        '--labelled',
        nargs='+',
        action='extend',
        required=True,
        metavar='PATH',
        help='annotation directories or files; for an image in several, the last one is used',
    )
    add_argument(
        '--unlabeled',
        '--unlabelled',
        nargs='+',
        action='extend',
        default=[],
        metavar='PATH',
        help='images and videos, as directories or lists, or video files; without any: supervised',
    )
    add_argument(
        '--val',
        nargs='+',
        action='extend',
        default=[],
        metavar='PATH',
        help='annotations to validate on',
    )
    add_argument('-o', '--output', default='my.py', metavar='FILE', help='default: my.py')
    add_argument('--force', action='store_true', help='replace that file if it exists')
    add_argument(
        '--method', help='default: recommended; also soft_teacher, ma_gcp, ocl_rupl and others'
    )
    add_argument(
        '--preset', choices=['cpu', 'gpu', 'paper'], help='default: gpu if there is one, else cpu'
    )
    add_argument(
        '--steps', type=int, help='optimizer steps; default: by preset and labeled image count'
    )
    add_argument(
        '--no-tile', dest='tile', action='store_false', help='never split large images into tiles'
    )
    add_argument = parser.add_argument_group('pretrained models').add_argument
    add_argument(
        '--weights',
        metavar='SOURCE',
        help='start from this detector: a run, an MMDetection checkpoint (path, URL or model-zoo '
        'name), or hf://facebook/detr-resnet-50',
    )
    add_argument(
        '--weights-config',
        metavar='FILE',
        help='the config of --weights, if it stores none or has custom modules',
    )
    add_argument(
        '--backbone',
        metavar='NAME',
        help='a timm model, or dinov2-small, dinov2-base, convnext-nano, convnext-tiny',
    )
    add_argument(
        '--teacher', metavar='RUN', help='a trained model that labels the unlabeled images'
    )
    add_reader_options(parser).add_argument(
        '--val-images', metavar='DIR', help='the image directory of --val'
    )


def run(args: argparse.Namespace) -> None:
    from mmssod.apis.config_generation import generate_config, presets, writer

    output = Path(args.output).expanduser()
    data, method, preset = generate_config(output, **get_command_options(args, 'output'))
    quoted_output = shlex.quote(str(output))
    work_dirs = (f'run{run_index if run_index > 1 else ""}' for run_index in count(1))
    work_dir = next(directory for directory in work_dirs if not Path(directory).exists())
    global_problems = [problem.message for problem in data.problems if not problem.file]
    file_problems = [
        f'{problem.file}: {problem.message}' for problem in data.problems if problem.file
    ]
    for message in global_problems + file_problems[:MAX_PRINTED_PROBLEMS]:
        print(f'warning: {message}', file=sys.stderr)
    if len(file_problems) > MAX_PRINTED_PROBLEMS:
        print(
            f'`mmssod check {quoted_output}` lists all {len(data.problems):,} problems.',
            file=sys.stderr,
        )
    pretrained_source = args.weights or args.backbone
    print(
        f'{writer.format_data_summary(data)}; classes: {len(data.classes)}.\n'
        f'Wrote {output}: {method}{f" from {pretrained_source}" if pretrained_source else ""}, '
        f'preset {preset} ({presets.PRESETS[preset].description}).\n'
        f'Next: mmssod train {quoted_output} --work-dir {work_dir}'
    )
