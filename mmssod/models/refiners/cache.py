"""A size-bounded disk cache of refiners' features, keyed by content."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from platformdirs import user_cache_path
from safetensors import SafetensorError

from mmssod.models.refiners.base import Features, Refiner
from mmssod.utils.cache_directory import evict_files
from mmssod.utils.fileio import atomic_write

DEFAULT_CACHE_DIRECTORY = user_cache_path('mmssod') / 'features'
FILE_SUFFIX = '.safetensors'
# Opening a cache evicts down to this fraction of the limit. It then only grows, as evicting during
# a scan of more images than fit would miss on every image.
EVICTION_TARGET_RATIO = 0.75


class FeatureCache:
    """Features in float16, one file per image and encoder. Processes may share the directory.

    Args:
        directory: where the files are kept.
        max_bytes: the size limit; 0 disables writing.
        writer_count: how many processes fill the free space at the same time.
        dtype: the autocast dtype of the encoders.
    """

    def __init__(
        self,
        directory: Path,
        max_bytes: float,
        writer_count: int = 1,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.directory, self.dtype = directory, dtype
        self._encoder_keys: dict[Refiner, str] = {}
        self._free_bytes = max_bytes and (max_bytes - self._evict_entries(max_bytes)) / writer_count

    def _evict_entries(self, max_bytes: float) -> int:
        """Delete the least recently used entries, and return the size of those that remain."""
        paths = self.directory.glob('[0-9a-f]' * 64 + FILE_SUFFIX)
        return evict_files(paths, lambda _: EVICTION_TARGET_RATIO * max_bytes)

    def _get_path(self, refiner: Refiner, image: np.ndarray) -> Path:
        if refiner not in self._encoder_keys:
            self._encoder_keys[refiner] = refiner.get_cache_key()
        device = refiner.enabled_classes.device.type
        key = f'{self._encoder_keys[refiner]}/{device}/{self.dtype}/{image.shape}'
        digest = hashlib.sha256(key.encode() + image.tobytes())
        return self.directory / f'{digest.hexdigest()}{FILE_SUFFIX}'

    def _write_entry(self, path: Path, payload: bytes) -> None:
        if len(payload) <= self._free_bytes:
            self._free_bytes -= len(payload)
            with suppress(OSError):  # A read-only or full disk only costs time.
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(path) as file:
                    file.write(payload)

    def get_features(self, refiner: Refiner, image: np.ndarray) -> Features:
        """Return `refiner.encode(image)` as float32, the same on a hit and on a miss."""
        path, device = self._get_path(refiner, image), refiner.enabled_classes.device
        try:
            features = safetensors.torch.load(path.read_bytes())
            with suppress(OSError):  # The cache may be read-only.
                os.utime(path)
        except (OSError, SafetensorError):
            with torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32):
                encoded = refiner.encode(image)
            features = {name: value.half().contiguous() for name, value in encoded.items()}
            self._write_entry(path, safetensors.torch.save(features))
        return {name: value.to(device).float() for name, value in features.items()}
