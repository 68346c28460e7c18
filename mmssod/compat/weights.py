"""Reading weight files without executing code from them.

The OpenMMLab model zoos use PyTorch's non-zip format, which `torch.load(weights_only=True)`
rejects. `load_legacy_checkpoint` parses that container, and decodes every pickle with the
restricted unpickler of `weights_only=True`.

Such a file holds five pickles (magic number, protocol version, system information, content,
storage keys), then for each storage key an int64 element count and the raw little-endian elements.
"""

import tarfile
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.torch
import torch
from torch._weights_only_unpickler import Unpickler, get_globals_in_pkl
from torch.serialization import MAGIC_NUMBER, PROTOCOL_VERSION

from mmssod.errors import UserError

PICKLE_COUNT = 5
ELEMENT_COUNT_BYTES = 8


class CorruptWeightsError(UserError):
    """A weight file that is truncated, corrupt, or not a weight file."""


class _Placeholder:
    """Replaces any class or function that a pickle references, such as mmengine's log buffers."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _CheckpointUnpickler(Unpickler):
    """Allocates a zeroed buffer for each storage that the content pickle references."""

    def __init__(self, file: BinaryIO, file_size: int) -> None:
        super().__init__(file, encoding='utf-8')
        self.buffers: dict[str, np.ndarray] = {}  # uint8, (element count, element size)
        self._storages: dict[str, torch.UntypedStorage] = {}
        self._remaining_bytes = file_size

    def persistent_load(self, pid: tuple) -> torch.TypedStorage:
        _, storage_type, key, _, element_count, view_metadata = pid
        if view_metadata is not None:
            raise ValueError(f'storage {key} is a view, which PyTorch 0.4 stopped writing')
        dtype = storage_type.dtype
        if key not in self._storages:
            self._remaining_bytes -= element_count * dtype.itemsize
            if self._remaining_bytes < 0:
                raise EOFError(f'storage {key} ends after the end of the file')
            buffer = torch.zeros(element_count, dtype.itemsize, dtype=torch.uint8)
            # `numpy()` also makes the storage non-resizable, so no tensor can exceed it.
            self.buffers[key], self._storages[key] = buffer.numpy(), buffer.untyped_storage()
        return torch.TypedStorage(wrap_storage=self._storages[key], dtype=dtype, _internal=True)


def get_legacy_globals(path: Path) -> set[str]:
    """Return the qualified names of the classes and functions that the file's pickles reference."""
    with open(path, 'rb') as file:
        return {name for _ in range(PICKLE_COUNT) for name in get_globals_in_pkl(file)}


def load_legacy_checkpoint(path: Path) -> Any:
    """Return the content of a non-zip checkpoint, with all tensors on the CPU.

    Raises:
        Exception: the file is truncated or malformed, or references a global that is not allowed.
    """
    with open(path, 'rb') as file:
        magic_number, version, _ = (Unpickler(file, encoding='utf-8').load() for _ in range(3))
        if (magic_number, version) != (MAGIC_NUMBER, PROTOCOL_VERSION):
            raise ValueError('the header is not that of a PyTorch checkpoint')
        unpickler = _CheckpointUnpickler(file, path.stat().st_size)
        checkpoint = unpickler.load()
        keys = Unpickler(file, encoding='utf-8').load()
        if sorted(keys) != sorted(unpickler.buffers):
            raise ValueError('the stored keys differ from the referenced storages')
        for key in keys:
            buffer = unpickler.buffers[key]
            element_count = int.from_bytes(file.read(ELEMENT_COUNT_BYTES), 'little')
            if element_count != len(buffer) or file.readinto(buffer.ravel().data) != buffer.nbytes:
                raise EOFError(f'storage {key} does not have {len(buffer)} elements')
    torch._utils._validate_loaded_sparse_tensors()
    return checkpoint


def _get_zip_globals(path: Path) -> Collection[str]:
    """Verify the archive's checksums, and return the globals that PyTorch does not allow."""
    # PyTorch writes checksums but does not verify them, so a flipped bit would load silently.
    with zipfile.ZipFile(path) as archive:
        if (entry := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f'the checksum of {entry} is wrong')
    return torch.serialization.get_unsafe_globals_in_checkpoint(path)


def _reject_tar_checkpoint(path: Path) -> None:
    """Raise a `UserError` with the conversion command for PyTorch's earliest format."""
    if not tarfile.is_tarfile(path):
        return
    with tarfile.open(path) as archive:
        if 'storages' in archive.getnames():
            raise UserError(
                f"{path} is in PyTorch's tar format, which cannot be loaded without running code "
                'from the file. If you trust its source, convert it in Python: '
                f"torch.save(torch.load({str(path)!r}, 'cpu', weights_only=False), 'new.pth')"
            )


def _load_pickled(path: Path) -> Any:
    is_zip = zipfile.is_zipfile(path)
    if not is_zip:
        _reject_tar_checkpoint(path)
    names = _get_zip_globals(path) if is_zip else get_legacy_globals(path)
    # PyTorch prefers its own safe globals to these. One class per name, as it keeps them in a set.
    placeholders = [(type('_Placeholder', (_Placeholder,), {}), name) for name in names]
    with torch.serialization.safe_globals(placeholders):  # type: ignore[arg-type]
        if is_zip:
            return torch.load(path, map_location='cpu', weights_only=True)
        return load_legacy_checkpoint(path)


def read_weights(path: str | Path) -> dict[str, Any]:
    """Return the content of a `.pth` or `.safetensors` file, on the CPU."""
    path = Path(path)
    if not path.is_file():
        raise UserError(f'{path} is not a file: give the path of a checkpoint.')
    try:
        if path.suffix == '.safetensors':
            checkpoint = safetensors.torch.load_file(path)
        else:
            checkpoint = _load_pickled(path)
    except (PermissionError, MemoryError, UserError):
        raise
    except Exception as error:  # A corrupt pickle can raise almost any exception type.
        raise CorruptWeightsError(
            f'{path} is damaged or is not a checkpoint ({type(error).__name__}): '
            'copy it again or use an earlier one.'
        ) from error
    if not isinstance(checkpoint, dict):
        raise CorruptWeightsError(
            f'{path} holds no named weights: give a checkpoint with a state_dict.'
        )
    return checkpoint
