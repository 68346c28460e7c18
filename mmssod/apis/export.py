"""Exporting a detector, optionally with an int8 graph that is checked on the validation images."""

import tempfile
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from tqdm import tqdm

from mmssod.apis._run_setup import load_run_data
from mmssod.apis.evaluate import evaluate_model, load_stored_config
from mmssod.data.files import PathLike
from mmssod.data.images import read_image
from mmssod.datasets.tiles import tile_images
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.detector import Detector
from mmssod.engine.onnx_detector import OnnxDetector
from mmssod.errors import UserError
from mmssod.export import GRAPH, INT8_GRAPH, build_files, check_output_directory, write_files

ONNX_PACKAGES = ('onnx', 'onnxruntime', 'onnxscript')
CALIBRATION_IMAGE_COUNT = 64
MAX_INT8_AP_LOSS = 1.0


@dataclass(frozen=True)
class Int8Scores:
    """The validation AP, from 0 to 100, of the float32 and the int8 graph."""

    float_ap: float
    int8_ap: float
    image_count: int

    @property
    def is_accepted(self) -> bool:
        return self.float_ap - self.int8_ap < MAX_INT8_AP_LOSS

    def __str__(self) -> str:
        scores = (
            f'AP on {self.image_count:,} validation images: {self.float_ap:.2f} in float32, '
            f'{self.int8_ap:.2f} in int8.'
        )
        if self.is_accepted:
            return scores
        return f'{scores} The loss is {MAX_INT8_AP_LOSS:g} AP or more, so {INT8_GRAPH} is omitted.'


@dataclass(frozen=True)
class ExportResult:
    files: list[Path]
    int8_scores: Int8Scores | None


def _sample_calibration_paths(detector: Detector, data_root: PathLike | None) -> list[str]:
    """Return a random sample of the labeled training images, or of their tiles."""
    if not detector.is_training_checkpoint:
        raise UserError(
            f'--int8 needs the training and validation images of a run, and {detector.checkpoint} '
            'is not from mmssod train: export without --int8.'
        )
    cfg = load_stored_config(detector.checkpoint, {}, data_root)
    images = load_run_data(cfg, ['labeled', 'val'], Checkpoint.read(detector.checkpoint)).labeled
    paths = tile_images(images, detector.tiling).paths
    indices = np.random.default_rng(0).permutation(len(paths))[:CALIBRATION_IMAGE_COUNT]
    return [paths[index] for index in sorted(indices.tolist())]


def _quantize_and_score(
    graph: bytes, detector: Detector, calibration_paths: list[str], data_root: PathLike | None
) -> tuple[bytes, Int8Scores]:
    from mmssod.export.quantization import quantize_graph

    images = (
        read_image(path, detector.intensity_range)
        for path in tqdm(calibration_paths, 'Calibrating', leave=False, disable=None)
    )
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings():
        # Warnings about an optimistic score apply to both graphs, and not to their difference.
        warnings.simplefilter('ignore', UserWarning)
        float_path, int8_path = Path(directory, GRAPH), Path(directory, INT8_GRAPH)
        float_path.write_bytes(graph)
        quantize_graph(float_path, int8_path, images)
        float_metrics, int8_metrics = (
            evaluate_model(
                OnnxDetector(path, 'cpu'), checkpoint=detector.checkpoint, data_root=data_root
            )
            for path in (float_path, int8_path)
        )
        if float_metrics['AP'] is None:
            raise UserError('--int8 needs validation images with boxes: export without --int8.')
        scores = Int8Scores(
            100 * float_metrics['AP'], 100 * int8_metrics['AP'], float_metrics['images']
        )
        return int8_path.read_bytes(), scores


def export_model(
    detector: Detector,
    output_directory: Path,
    onnx: bool = False,
    int8: bool = False,
    force: bool = False,
    data_root: PathLike | None = None,
) -> ExportResult:
    """Build and verify all the files of an export, and then write them.

    Args:
        detector: The model to export.
        output_directory: It is created if necessary.
        onnx: Also write the ONNX graph.
        int8: Implies `onnx`. Also write a quantized graph, if it loses under `MAX_INT8_AP_LOSS`.
        force: Replace the files of an earlier export.
        data_root: Override of the checkpoint's `data.root`, for `int8`.
    """
    if (onnx or int8) and not all(map(find_spec, ONNX_PACKAGES)):
        raise UserError(
            f"ONNX export needs {', '.join(ONNX_PACKAGES)}: pip install 'mmssod[onnx]'."
        )
    if data_root is not None and not int8:
        raise UserError('--data-root has no effect without --int8: add --int8, or remove it.')
    check_output_directory(output_directory, force)
    calibration_paths = _sample_calibration_paths(detector, data_root) if int8 else []
    contents, scores = build_files(detector, onnx or int8), None
    if int8:
        graph, scores = _quantize_and_score(contents[GRAPH], detector, calibration_paths, data_root)
        if scores.is_accepted:
            contents[INT8_GRAPH] = graph
    return ExportResult(write_files(contents, output_directory), scores)
