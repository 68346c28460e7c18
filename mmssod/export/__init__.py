"""Exporting a trained detector to files that do not depend on mmssod."""

import inspect
import io
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import torch

from mmssod.data import decoding, tiling
from mmssod.engine.detector import Detector
from mmssod.engine.run_directory import EXPORTED_WEIGHTS_FILE
from mmssod.errors import UserError, attach_filename
from mmssod.export.mmdetection import MMDetectionExporter
from mmssod.utils.fileio import atomic_write

CONFIG, WEIGHTS, METADATA = 'config.py', EXPORTED_WEIGHTS_FILE, 'metadata.json'
GRAPH, INT8_GRAPH = 'model.onnx', 'model.int8.onnx'
DECODER, TILING = 'decoding.py', 'tiling.py'
FILE_NAMES = (CONFIG, WEIGHTS, METADATA, GRAPH, INT8_GRAPH, DECODER, TILING)


def _get_decoder_source(intensity_range: decoding.IntensityRange) -> str:
    """Return the source of `mmssod.data.decoding`, with `intensity_range` as its default."""
    return re.sub(
        r'(?m)^(DEFAULT_INTENSITY_RANGE\b.*= ).*$',
        rf'\g<1>{intensity_range!r}',
        inspect.getsource(decoding),
    )


def check_output_directory(output_directory: Path, force: bool) -> None:
    """Raise `UserError` if an export would replace a file without `force`."""
    if output_directory.exists() and not output_directory.is_dir():
        raise UserError(f'{output_directory} is a file: -o must be a directory.')
    for name in FILE_NAMES:
        if os.path.lexists(path := output_directory / name) and not force:
            raise UserError(f'{path} exists: choose another directory, or add --force.')


def build_files(detector: Detector, onnx: bool = False) -> dict[str, bytes]:
    """Return the content of each file of an export, by name. The graph is verified."""
    exporter, weights = MMDetectionExporter(detector), io.BytesIO()
    torch.save(exporter.build_checkpoint(), weights)
    contents = {
        WEIGHTS: weights.getvalue(),
        CONFIG: exporter.format_config().encode(),
        METADATA: f'{json.dumps(exporter.metadata, indent=2)}\n'.encode(),
        DECODER: _get_decoder_source(detector.intensity_range).encode(),
    }
    if detector.tiling:
        contents[TILING] = inspect.getsource(tiling).encode()
    if onnx:
        from mmssod.export.onnx_file import export_verified_onnx

        contents[GRAPH] = export_verified_onnx(exporter)
    return contents


def write_files(contents: Mapping[str, bytes], output_directory: Path) -> list[Path]:
    """Write the result of `build_files`, and return the paths."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in (GRAPH, INT8_GRAPH):  # An earlier graph would not match these weights.
        (output_directory / name).unlink(missing_ok=True)
    for name, content in contents.items():
        with attach_filename(path := output_directory / name), atomic_write(path) as file:
            file.write(content)
    return [output_directory / name for name in contents]


def export_detector(
    detector: Detector, output_directory: Path, onnx: bool = False, force: bool = False
) -> list[Path]:
    """Build and verify all the files, then write them and return their paths."""
    check_output_directory(output_directory, force)
    return write_files(build_files(detector, onnx), output_directory)
