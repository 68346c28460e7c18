"""`Model`, the object that `mmssod.train` and `mmssod.load` return."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmssod.apis.predict import PredictionSummary, predict_sources
from mmssod.data.files import PathLike
from mmssod.engine.base_detector import BaseDetector, emit_warning
from mmssod.engine.onnx_detector import OnnxDetector
from mmssod.errors import UserError


class Model:
    """A trained detector, with the commands that take one as methods.

    Calling it, `stream`, `classes` and all other attributes are those of `detector`.
    """

    detector: BaseDetector

    def __init__(self, detector: BaseDetector) -> None:
        self.detector = detector

    def __getattr__(self, name: str) -> Any:
        if name.startswith('_') or name == 'detector':  # Copying looks these up on an empty object.
            raise AttributeError(name)
        return getattr(self.detector, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == 'detector':
            super().__setattr__(name, value)
        else:
            setattr(self.detector, name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.detector)})

    def __repr__(self) -> str:
        return f'<Model {self.checkpoint}: {", ".join(self.classes)}>'

    def __call__(
        self, images: Any, min_score: float | None = None, *, frame_stride: int = 1
    ) -> Any:
        """Return a `Prediction` for one image, or a list for several, a directory or a video.

        See `BaseDetector.__call__`.
        """
        return self.detector(images, min_score, frame_stride=frame_stride)

    def predict(
        self, images: PathLike | Sequence[PathLike], output: PathLike | None = None, **options: Any
    ) -> PredictionSummary:
        """Write predictions as labels. See `predict_sources` for the arguments."""
        return predict_sources(self.detector, images, output, **options)

    def evaluate(self, dataset: PathLike | None = None, **options: Any) -> dict[str, Any]:
        """Return the metrics on `dataset`, by default on the run's validation images.

        Args:
            dataset: An annotation dataset in any supported format.
            options: `split`, `data_root` and the reader options; see `evaluate_model`.
        """
        from mmssod.apis.evaluate import evaluate_model

        detector = self.detector
        return evaluate_model(
            detector,
            dataset,
            checkpoint=detector.checkpoint if detector.is_training_checkpoint else None,
            score_thresholds=detector.score_thresholds,
            **options,
        )

    def export(self, output: PathLike = 'model', **options: Any) -> list[Path]:
        """Write the files of `mmssod export` into the directory `output`, and return their paths.

        Args:
            output: The directory.
            options: `onnx`, `int8`, `force` and `data_root`; see `export_model`.
        """
        detector = self._get_pytorch_detector('export')
        from mmssod.apis._process_state import preserve_process_state
        from mmssod.apis.export import export_model

        with preserve_process_state():
            result = export_model(detector, Path(output).expanduser(), **options)
        if result.int8_scores and not result.int8_scores.is_accepted:
            emit_warning(str(result.int8_scores))
        return result.files

    def select(self, images: PathLike | Sequence[PathLike], *args: Any, **options: Any) -> Any:
        """Choose the images to label next. See `select_images` for the arguments."""
        detector = self._get_pytorch_detector('select')
        from mmssod.apis._process_state import preserve_process_state
        from mmssod.apis.select import select_images

        with preserve_process_state():
            return select_images(detector, images, *args, **options)

    def audit(self, *args: Any, **options: Any) -> Any:
        """Rank the probably wrong annotations. See `audit_labels` for the arguments."""
        detector = self._get_pytorch_detector('audit')
        from mmssod.apis._process_state import preserve_process_state
        from mmssod.apis.audit import audit_labels

        with preserve_process_state():
            return audit_labels(detector, *args, **options)

    def _get_pytorch_detector(self, operation: str) -> Any:
        if isinstance(self.detector, OnnxDetector):
            raise UserError(
                f'{operation} does not apply to the ONNX file {self.checkpoint}: load the run '
                'directory instead.'
            )
        return self.detector
