"""Loading a run, a checkpoint or an export for inference. An ONNX file imports no PyTorch."""

from pathlib import Path

from mmssod.data.files import PathLike
from mmssod.data.tiled_detection import resolve_tiling
from mmssod.engine.base_detector import BaseDetector
from mmssod.engine.run_directory import RunDirectory
from mmssod.errors import UserError

EXPORT_FILE_NAMES = ('weights.pth', 'model.onnx', 'model.int8.onnx')  # in order of preference


def _resolve_export_path(path: Path) -> Path:
    """Return the model file if `path` is an export directory, and otherwise `path`."""
    if path.is_dir() and not RunDirectory(path).list_checkpoint_steps():
        return next((path / name for name in EXPORT_FILE_NAMES if (path / name).is_file()), path)
    return path


def load_detector(
    source: PathLike,
    config: PathLike | None = None,
    model: str | None = None,
    device: str | None = None,
    refine: bool = False,
    tile: bool | int | None = None,
    masks: bool = False,
) -> BaseDetector:
    """Return a `Detector` or an `OnnxDetector`. The arguments are those of `mmssod.load`."""
    path = _resolve_export_path(Path(source).expanduser())
    if not path.exists():
        raise UserError(f'There is no run directory, checkpoint or export {path}: check the path.')
    detector: BaseDetector
    if path.suffix.lower() == '.onnx':
        from mmssod.engine.onnx_detector import OnnxDetector

        for name, value in dict(config=config, model=model, refine=refine).items():
            if value:
                raise UserError(
                    f'{name}={value!r} does not apply to the ONNX file {path}: omit it, or give '
                    'the run directory.'
                )
        detector, refiner_cfgs = OnnxDetector(path, device), None
    else:
        from mmssod.engine.detector import Detector

        detector = Detector(path, config, model, device, refine)
        refiner_cfgs = detector.config.model.get('refiners')
    if detector.scale:
        detector.tiling = resolve_tiling(tile, detector.tiling, detector.scale)
    elif tile is True:
        raise UserError(f'{path} does not record its scale: give a tile size, or export it again.')
    elif tile:
        detector.tiling = resolve_tiling(tile, None, (tile, tile))
    detector.warn_on_oversized_images = tile is not False
    if masks:
        from mmssod.engine.segmentation import Segmenter

        detector.segmenter = Segmenter(refiner_cfgs, detector.device)
    return detector
