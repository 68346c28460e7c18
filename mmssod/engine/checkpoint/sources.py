"""Reading the checkpoint that `load_from` or `init --weights` names."""

import hashlib
import os
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlparse

import torch
from mmengine import Config

from mmssod.compat.pretrained import HUB_PREFIX, WEIGHTS_FILE, download_url
from mmssod.engine.checkpoint.detr import COCO_CLASSES, read_detr_checkpoint
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.checkpoint.model_zoo import ZooModel, find_zoo_model, read_model_zoo
from mmssod.engine.run_directory import resolve_checkpoint_path
from mmssod.errors import UserError
from mmssod.utils.validation import format_suggestion

HUB_FILES = ('config.json', WEIGHTS_FILE)
URL_PREFIXES = ('http://', 'https://')


def read_checkpoint_source(source: str) -> Checkpoint:
    """Read a checkpoint, downloading it unless it is cached.

    Args:
        source: A run or export directory, a checkpoint file or URL, a name in MMDetection's model
            zoo, or a Transformers DETR as `hf://REPOSITORY` or as a directory.

    Returns:
        The checkpoint. For a DETR or a model-zoo file, `meta['cfg']` is its config as a dict.
    """
    path = Path(source).expanduser()
    zoo_model = None
    if source.startswith((HUB_PREFIX, *URL_PREFIXES)):
        paths = _download(source)
        if source.startswith(HUB_PREFIX):
            return read_detr_checkpoint(*paths)
        path = paths[0]
    elif not os.path.exists(path):
        if (zoo_model := read_model_zoo().get(source)) is None:
            hint = format_suggestion(source, read_model_zoo())
            raise UserError(
                f'{source} is not a file, a run directory or a model-zoo name. '
                + (hint if hint.startswith('Did') else 'Check the path.')
            )
        path = _download(zoo_model.url)[0]
    elif all((path / name).is_file() for name in HUB_FILES):
        return read_detr_checkpoint(*(path / name for name in HUB_FILES))
    checkpoint = Checkpoint.read(resolve_checkpoint_path(path))
    if not checkpoint.is_native and (zoo_model := zoo_model or find_zoo_model(path.name)):
        return _add_zoo_metadata(checkpoint, zoo_model)
    return checkpoint


def _download(source: str) -> list[Path]:
    """Return the cached file of a URL, or the `HUB_FILES` of a hub repository."""
    try:
        if source.startswith(HUB_PREFIX):
            from huggingface_hub import hf_hub_download

            repository = source.removeprefix(HUB_PREFIX)
            return [Path(hf_hub_download(repository, name)) for name in HUB_FILES]
        directory = Path(torch.hub.get_dir(), 'checkpoints')
        if find_zoo_model(PurePosixPath(urlparse(source).path).name) is None:
            # Only the model zoo's file names are unique; others, such as epoch_12.pth, collide.
            directory /= hashlib.sha256(source.encode()).hexdigest()[:16]
        return [download_url(source, directory)]
    except Exception as error:  # Each download library has its own exceptions.
        raise UserError(
            f'Could not download {source} ({type(error).__name__}): check the name and the '
            'network, or give the path of a local copy.'
        ) from error


def _add_zoo_metadata(checkpoint: Checkpoint, zoo_model: ZooModel) -> Checkpoint:
    """Replace the stored config, which is often for MMDetection 2, by the packaged one."""
    cfg = Config.fromfile(zoo_model.config_file, import_custom_modules=False).to_dict()
    meta: dict[str, Any] = {**checkpoint.meta, 'cfg': cfg}
    if checkpoint.classes is None and cfg.get('dataset_type') == 'CocoDataset':
        meta['dataset_meta'] = dict(classes=COCO_CLASSES)
    # The earliest FCOS checkpoints predate `AnchorFreeHead`'s layer names.
    weights = {
        name.replace('bbox_head.fcos_', 'bbox_head.conv_'): value
        for name, value in checkpoint.weights.items()
    }
    return Checkpoint(checkpoint.path, dict(state_dict=weights, meta=meta))
