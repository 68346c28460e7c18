"""Loading a run's detector with the images that it was trained and validated on."""

import os
from collections.abc import Iterable
from typing import Any

from mmengine.config import Config
from tqdm import tqdm

from mmssod.apis._run_setup import load_run_data
from mmssod.data.files import PathLike, is_within
from mmssod.data.load import LoadedData
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.checkpoint.loading import require_classes
from mmssod.engine.detector import Detector
from mmssod.errors import UserError


def load_run(
    source: PathLike | Detector, data_root: PathLike | None, **detector_options: Any
) -> tuple[Detector, LoadedData]:
    """Return the detector, and its `labeled` and `val` images with their current annotations."""
    detector = source if isinstance(source, Detector) else Detector(source, **detector_options)
    data_cfg = dict(detector.config.data)
    if not data_cfg.get('labeled'):
        raise UserError(
            f'{detector.checkpoint} does not name its labeled images: give the run directory of '
            'mmssod train, or an mmssod config with --config.'
        )
    if data_root is not None:
        data_cfg['root'] = os.path.abspath(os.path.expanduser(data_root))
    checkpoint = Checkpoint.read(detector.checkpoint)
    data = load_run_data(Config(dict(data=data_cfg)), ['labeled', 'val'], checkpoint)
    require_classes(checkpoint, data.classes)
    return detector, data


def check_output_overlap(output: str, paths: Iterable[str]) -> None:
    """Raise `UserError` if replacing `output` would delete one of the images `paths`."""
    for directory in set(map(os.path.dirname, paths)):
        if is_within(directory, output):
            raise UserError(
                f'The output {output} would be replaced, but it holds the input images in '
                f'{directory}: choose another output path.'
            )


def show_progress[T](items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Iterate with a progress bar, if there is a terminal."""
    return tqdm(items, description, total, leave=False, unit=' images', delay=1, disable=None)
