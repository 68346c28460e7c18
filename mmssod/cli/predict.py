"""Detect objects in images and videos, and write them as labels that annotation tools import.

A file that cannot be read is reported and skipped.

examples:
  mmssod predict run photos/ -o labels.json
  mmssod predict run photos/ -o labels --format yolo --masks --draw drawn
  mmssod predict model/model.onnx clip.mp4 --frame-stride 5 --draw drawn.mp4
  mmssod predict run survey.tif --tile
"""

import argparse

from mmssod.cli._options import add_detector_options, get_command_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_detector_options(parser)
    add_argument = parser.add_argument
    add_argument('images', nargs='+', metavar='INPUT', help='directories, lists, images or videos')
    add_argument(
        '-o', '--output', metavar='PATH', help='default: predictions.json, or predictions/'
    )
    add_argument(
        '--format', choices=['coco', 'yolo', 'voc'], default='coco', help='default: coco (JSON)'
    )
    add_argument(
        '--min-score',
        type=float,
        metavar='S',
        help="minimum box score; default: the run's threshold for each class, or else 0.3",
    )
    add_tiling_argument = parser.add_mutually_exclusive_group().add_argument
    add_tiling_argument(
        '--tile',
        type=int,
        nargs='?',
        const=True,
        metavar='SIZE',
        help='detect on overlapping tiles of SIZE pixels, or of the training resolution; '
        'on by default for a run that was trained on tiles',
    )
    add_tiling_argument(
        '--no-tile', dest='tile', action='store_const', const=False, help='use whole images'
    )
    add_argument(
        '--frame-stride', type=int, default=1, metavar='N', help='use every Nth video frame'
    )
    add_argument('--masks', action='store_true', help='add a polygon to each box, with SAM')
    add_argument(
        '--refine', action='store_true', help="apply the run's refiners, or else SAM, to the boxes"
    )
    add_argument(
        '--draw', metavar='PATH', help='also draw the boxes: into a directory, or a video file'
    )
    add_argument('--rank', metavar='FILE', help='also list the images, by decreasing uncertainty')
    add_argument('--batch-size', type=int, default=8, metavar='N', help='default: 8')
    add_argument(
        '--workers', type=int, metavar='N', help='decoder threads; default: 2, or 4 on a GPU'
    )
    add_argument('--device', help='such as cpu or cuda:1; default: a GPU if there is one')


def run(args: argparse.Namespace) -> None:
    from mmssod.apis.predict import load_and_predict
    from mmssod.data.formats.writers import escape_path
    from mmssod.data.problems import format_count

    detector, summary = load_and_predict(**get_command_options(args))
    thresholds = detector.get_thresholds(args.min_score)
    threshold_description = f'with a score of {thresholds[0]:g} or more'
    if args.min_score is None and detector.score_thresholds:
        threshold_description = (
            f'at the validated per-class thresholds ({thresholds.min():.2f} to '
            f'{thresholds.max():.2f}; override with --min-score)'
        )
    counts = {'image': summary.image_count, 'video frame': summary.frame_count}
    input_description = ' and '.join(
        format_count(count, kind) for kind, count in counts.items() if count
    )
    tiling_description = (
        ', on tiles of {} x {}'.format(*detector.tiling.size) if detector.tiling else ''
    )
    print(
        f'{format_count(summary.box_count, "box", "boxes")} {threshold_description} in '
        f'{input_description}{tiling_description}, by the {detector.role} of {detector.checkpoint}.'
    )
    for refiner in detector.refiners.values():
        print(f'{type(refiner).__name__} was applied to {refiner.enabled_classes.sum()} classes.')
    if summary.skipped_count:
        print(f'{summary.skipped_count:,} could not be read, and were skipped.')
    if ignored_suffixes := summary.ignored_suffixes:
        suffixes = ', '.join(
            f'{count:,} {escape_path(suffix)}' for suffix, count in ignored_suffixes.most_common(5)
        )
        print(
            f'{ignored_suffixes.total():,} files are not in a supported image format: {suffixes}.'
        )
    print(f'Wrote {", ".join(summary.output_paths)}.')
