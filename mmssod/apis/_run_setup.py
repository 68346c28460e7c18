"""Setup that training and evaluation share: process group, directory lock and data."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from mmengine.config import Config
from mmengine.dist import is_main_process

from mmssod.data.classes import find_classes, remap_classes
from mmssod.data.load import LoadedData, load_data
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.checkpoint.loading import has_classes
from mmssod.engine.checkpoint.split_record import get_recorded_split, inherit_split_version
from mmssod.engine.run_directory import RunDirectory
from mmssod.engine.runner.process_group import init_process_group
from mmssod.engine.runner.runtime_errors import translate_runtime_errors
from mmssod.engine.runner.unreadable_images import require_readable_images
from mmssod.errors import UserError
from mmssod.utils.distributed import synchronize_errors


@contextmanager
def enter_run_context(cfg: Config, launcher: str) -> Iterator[None]:
    """Initialize the process group, and translate runtime errors to `UserError`."""
    with (
        translate_runtime_errors(),
        init_process_group(launcher, cfg.get('env_cfg', {}).get('dist_cfg') or {}),
    ):
        yield


@contextmanager
def lock_work_dir(work_dir: str) -> Iterator[None]:
    """Hold the lock of `work_dir` on the main process. A failure raises on every rank."""
    with ExitStack() as stack:
        with synchronize_errors():
            if is_main_process():
                stack.enter_context(RunDirectory(work_dir).lock())
        yield


def load_run_data(cfg: Config, parts: Collection[str], checkpoint: Checkpoint | None) -> LoadedData:
    """Load the data `parts`. Classes that match the checkpoint's are remapped to its order."""
    scale = cfg.data.get('scale')
    is_pair = isinstance(scale, list | tuple) and len(scale) == 2
    if not (is_pair and all(isinstance(side, int) and side >= 16 for side in scale)):
        raise UserError(
            f'data.scale must be two side lengths of at least 16 pixels, such as (1333, 800), '
            f'not {scale}.'
        )
    if checkpoint is not None:
        inherit_split_version(cfg.data, checkpoint)
    with synchronize_errors():
        data = load_data(cfg.data, parts, get_recorded_split(checkpoint))
    if checkpoint is not None and checkpoint.classes:
        # A validation file may lack a class that the training file had.
        allows_missing_classes = 'labeled' not in parts and not cfg.data.get('classes')
        is_subset = min(find_classes(data.classes, checkpoint.classes)) >= 0
        if has_classes(checkpoint, data.classes) or (allows_missing_classes and is_subset):
            labeled, val = (
                remap_classes(images, checkpoint.classes) for images in (data.labeled, data.val)
            )
            data = replace(data, classes=checkpoint.classes, labeled=labeled, val=val)
    require_readable_images(data)
    return data
