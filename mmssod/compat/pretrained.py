"""`init_cfg=dict(type='Pretrained')` for the Hugging Face hub, directories and safetensors."""

import logging
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch
from mmengine.logging import print_log
from mmengine.model.weight_init import PretrainedInit
from mmengine.registry import WEIGHT_INITIALIZERS
from mmengine.runner import checkpoint as mmengine_checkpoint
from torch import nn

from mmssod.compat.weights import read_weights
from mmssod.errors import UserError

HUB_PREFIX = 'hf://'
WEIGHTS_FILE = 'model.safetensors'
# A backbone may add a few layers to the pretrained ones (deformable offsets, attention).
MIN_LOADED_FRACTION = 0.9
MAX_LISTED_TENSORS = 3


def download_url(url: str, directory: str | Path, progress: bool = True) -> Path:
    """Download `url` into `directory` unless a file of its name is there, and return the path."""
    path = Path(directory, Path(urlparse(url).path).name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path), progress=progress)
    return path


def _load_url(
    url: str, model_dir: str | None = None, map_location: Any = None, progress: bool = True
) -> dict[str, Any]:
    """Download `url` into torch.hub's cache, and read it onto the CPU with `read_weights`.

    Replaces mmengine's `load_url`, which unpickles the download with `weights_only=False`.
    """
    directory = model_dir or Path(torch.hub.get_dir(), 'checkpoints')
    return read_weights(download_url(url, directory, progress))


def _format_tensor_list(descriptions: list[str]) -> str:
    omitted_count = len(descriptions) - MAX_LISTED_TENSORS
    suffix = f' and {omitted_count} more' if omitted_count > 0 else ''
    return ', '.join(descriptions[:MAX_LISTED_TENSORS]) + suffix


def read_source(source: str) -> dict[str, Any]:
    """Return the content of a weight file, a directory's, a URL or an `hf://` repository."""
    if '://' not in source:
        path = Path(source).expanduser()
        return read_weights(path / WEIGHTS_FILE if path.is_dir() else path)
    try:
        if source.startswith(HUB_PREFIX):
            from huggingface_hub import hf_hub_download

            return read_weights(hf_hub_download(source.removeprefix(HUB_PREFIX), WEIGHTS_FILE))
        return mmengine_checkpoint.CheckpointLoader.load_checkpoint(source, map_location='cpu')
    except UserError:  # The download succeeded, and the message names the cached file.
        raise
    except Exception as error:  # Each download library has its own exceptions.
        raise UserError(
            f'Could not download {source} ({type(error).__name__}): check the name and the '
            'network, or set model.detector.backbone.init_cfg.checkpoint to a local copy.'
        ) from error


def _find_extra_block(module: nn.Module, names: Iterable[str]) -> str | None:
    """Return a block in `names` that `module` lacks. ResNet-101 is a superset of ResNet-50."""
    submodules = dict(module.named_modules())
    for name in names:
        stage, _, suffix = name.partition('.')
        block = f'{stage}.{suffix.partition(".")[0]}'
        if stage in getattr(module, 'res_layers', ()) and block not in submodules:
            return block
    return None


class CheckedPretrainedInit(PretrainedInit):
    """Loads pretrained weights, and rejects those of another architecture."""

    def __call__(self, module: nn.Module) -> None:
        checkpoint = read_source(self.checkpoint)
        prefix = f'{self.prefix.rstrip(".")}.' if self.prefix else ''
        source_weights = {
            name.removeprefix('module.').removeprefix(prefix): value
            for name, value in checkpoint.get('state_dict', checkpoint).items()
        }
        matched_weights = {
            name: source_weights[name]
            for name, value in module.state_dict().items()
            if name in source_weights and source_weights[name].shape == value.shape
        }
        element_counts = {name: parameter.numel() for name, parameter in module.named_parameters()}
        loaded_fraction = sum(
            size for name, size in element_counts.items() if name in matched_weights
        ) / sum(element_counts.values())
        if loaded_fraction < MIN_LOADED_FRACTION:
            raise UserError(
                f'{self.checkpoint} fits only {loaded_fraction:.0%} of this '
                f'{type(module).__name__}: set init_cfg.checkpoint to weights of the same '
                'architecture and depth.'
            )
        if block := _find_extra_block(module, source_weights):
            raise UserError(
                f'{self.checkpoint} is of a deeper network, as it also has {block}: set '
                'init_cfg.checkpoint to weights of the same depth.'
            )
        if mismatches := [
            f'{name} (expected {tuple(value.shape)}, found {tuple(source_weights[name].shape)})'
            for name, value in module.state_dict().items()
            if name in source_weights and name not in matched_weights
        ]:
            raise UserError(
                f'{self.checkpoint} has tensors of another shape than this '
                f'{type(module).__name__}: {_format_tensor_list(mismatches)}. Set '
                'init_cfg.checkpoint to weights of the same architecture, or remove those tensors '
                'from the file to initialize them randomly.'
            )
        module.load_state_dict(matched_weights, strict=False)
        loaded_percent = math.floor(100 * loaded_fraction)
        message = f'Loaded {loaded_percent}% of {type(module).__name__} from {self.checkpoint}'
        if missing_names := [name for name in element_counts if name not in matched_weights]:
            message += f'; not in the file, so not pretrained: {_format_tensor_list(missing_names)}'
        print_log(message, 'current', logging.WARNING if missing_names else logging.INFO)


def install() -> None:
    mmengine_checkpoint.load_url = _load_url
    WEIGHT_INITIALIZERS.register_module('Pretrained', force=True, module=CheckedPretrainedInit)
