"""Write a detector that MMDetection loads, and optionally ONNX graphs.

examples:
  mmssod export run -o model
  mmssod export run -o model --onnx
  mmssod export run -o model --int8
"""

import argparse
from pathlib import Path

from mmssod.cli._options import add_detector_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_detector_options(parser)
    add_argument = parser.add_argument
    add_argument('-o', '--output', default='model', metavar='DIR', help='default: model')
    add_argument(
        '--onnx', action='store_true', help='also write model.onnx, from an image to its boxes'
    )
    add_argument(
        '--int8',
        action='store_true',
        help='also write model.onnx and, if it loses under 1 AP, the faster model.int8.onnx',
    )
    add_argument('--data-root', metavar='DIR', help="overrides the run's data.root, for --int8")
    add_argument(
        '--force', action='store_true', help="replace an earlier export's files in that directory"
    )


def run(args: argparse.Namespace) -> None:
    from mmssod.apis.export import export_model
    from mmssod.engine.detector import Detector
    from mmssod.utils.signals import exit_on_termination

    detector = Detector(args.source, args.config, args.model, 'cpu')
    output_directory = Path(args.output).expanduser()
    with exit_on_termination():
        result = export_model(
            detector, output_directory, args.onnx, args.int8, args.force, args.data_root
        )
    files = ', '.join(map(str, result.files))
    print(f'Wrote the {detector.role} of {detector.checkpoint}: {files}.')
    if args.onnx or args.int8:
        print("In onnxruntime, model.onnx gave PyTorch's boxes.")
    if result.int8_scores:
        print(result.int8_scores)
