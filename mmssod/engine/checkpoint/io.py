"""The checkpoint file: primitive values and tensors, written atomically."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmssod.compat.weights import CorruptWeightsError, read_weights
from mmssod.config.data_root import resolve_data_root
from mmssod.data.config import LEGACY_SPLIT_VERSION
from mmssod.errors import UserError
from mmssod.utils.fileio import atomic_write

FORMAT_VERSION = 1


def to_serializable(value: Any) -> Any:
    """Convert `value` to types that `torch.load` accepts with `weights_only=True`."""
    if isinstance(value, Mapping):
        return {to_serializable(key): to_serializable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(
            to_serializable(item) for item in value
        )
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, type):
        return value.__name__
    return value if value is None or isinstance(value, str | int | float) else str(value)


def is_extra_state(name: str) -> bool:
    """Return whether a `state_dict` key is from `get_extra_state`, so has no fixed shape."""
    return name.endswith('_extra_state')


def validate_serializable(value: Any, name: str) -> None:
    """Reject the state `name` if `value` would not round-trip through a checkpoint."""
    if isinstance(value, dict | list | tuple):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            validate_serializable(item, name)
    elif value is not None and not isinstance(value, Tensor | str | int | float):
        raise UserError(
            f'{name} holds a {type(value).__name__}, which a checkpoint cannot store: make '
            'get_extra_state return tensors, numbers and strings in lists, tuples and dicts.'
        )


def _iter_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_tensors(item)


def _is_finite(value: Any) -> bool:
    float_tensors = (t for t in _iter_tensors(value) if t.is_floating_point() and t.numel())
    # `aminmax` propagates NaN and infinity, in one pass and without allocating a mask.
    return all(bool(torch.stack(tensor.aminmax()).isfinite().all()) for tensor in float_tensors)


def write_checkpoint(path: Path, state: Mapping[str, Any]) -> None:
    state = {'format_version': FORMAT_VERSION, **to_serializable(state)}
    if not _is_finite(state):
        raise UserError(
            f'The weights have become non-finite, so {path.name} was not written: lower '
            'optim_wrapper.optimizer.lr and continue with --resume.'
        )
    try:
        with atomic_write(path) as file:
            torch.save(state, file)
    except (OSError, RuntimeError) as error:  # PyTorch wraps OSError in RuntimeError.
        reason = error if isinstance(error, OSError) else error.__context__ or error
        raise UserError(
            f'{path} could not be written ({reason}); the earlier checkpoints are intact: free '
            'some disk space and continue with --resume.'
        ) from error


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint of mmssod (`is_native`), or of an MMDetection detector or SoftTeacher."""

    path: Path
    content: dict[str, Any]

    @staticmethod
    def read(path: str | Path) -> 'Checkpoint':
        checkpoint = Checkpoint(Path(path), read_weights(path))
        version = checkpoint.content.get('format_version', FORMAT_VERSION)
        if not isinstance(version, int) or version > FORMAT_VERSION:
            raise UserError(f'{path} has format {version}, from a newer mmssod: upgrade mmssod.')
        if checkpoint.is_native and not isinstance(checkpoint.meta.get('config'), dict):
            raise CorruptWeightsError(
                f'{path} has no meta.config: copy it again or use an earlier one.'
            )
        if not any(isinstance(value, Tensor) for value in checkpoint.weights.values()):
            raise CorruptWeightsError(
                f'{path} holds no weights: give a checkpoint with a state_dict.'
            )
        if not _is_finite(checkpoint.weights):
            raise CorruptWeightsError(
                f'{path} holds non-finite weights: use an earlier checkpoint.'
            )
        if checkpoint.is_native and isinstance(data := checkpoint.meta['config'].get('data'), dict):
            resolve_data_root(data, checkpoint.path.parent)
            if 'split' not in checkpoint.content:  # Written by mmssod 0.1.0.
                data.setdefault('split_version', LEGACY_SPLIT_VERSION)
        return checkpoint

    @property
    def is_native(self) -> bool:
        return 'format_version' in self.content

    @property
    def weights(self) -> dict[str, Any]:
        weights = self.content.get('state_dict', self.content)
        entries = weights.items() if isinstance(weights, dict) else ()
        return {str(name).removeprefix('module.'): value for name, value in entries}

    @property
    def meta(self) -> dict[str, Any]:
        meta = self.content.get('meta')
        return meta if isinstance(meta, dict) else {}

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The class names from MMDetection 3 or 2 metadata, or None if there are none."""
        dataset = self.meta.get('dataset_meta')
        dataset = dataset if isinstance(dataset, dict) else {}
        names = dataset.get('classes') or dataset.get('CLASSES') or self.meta.get('CLASSES')
        return tuple(map(str, names)) if isinstance(names, list | tuple) else None
