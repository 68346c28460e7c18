"""`Detector`, which runs a checkpoint with PyTorch."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from mmssod.data.classes import validate_class_names
from mmssod.data.config import parse_tiling
from mmssod.data.detections import Detections
from mmssod.data.files import PathLike
from mmssod.engine.base_detector import BaseDetector
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.checkpoint.loading import load_for_inference
from mmssod.engine.checkpoint.thresholds import read_score_thresholds
from mmssod.engine.inference import detect_arrays
from mmssod.engine.inference_config import load_inference_config, read_embedded_config
from mmssod.engine.inputs import compute_resized_size
from mmssod.engine.refinement import apply_refiners, load_refiners
from mmssod.engine.run_directory import resolve_checkpoint_path
from mmssod.errors import UserError
from mmssod.models.detectors.teacher_student import ROLES
from mmssod.models.refiners.cache import DEFAULT_CACHE_DIRECTORY, FeatureCache
from mmssod.utils.validation import validate_choice


class Detector(BaseDetector):
    """A training checkpoint, an export's weights, or MMDetection's. See `mmssod.load`."""

    scale: tuple[int, int]

    def __init__(
        self,
        run: PathLike,
        config: PathLike | None = None,
        model: str | None = None,
        device: str | None = None,
        refine: bool = False,
    ) -> None:
        run = os.path.expanduser(run)
        if not os.path.exists(run):
            raise UserError(f'There is no run directory or checkpoint {run}: check the path.')
        checkpoint = Checkpoint.read(resolve_checkpoint_path(run))
        self.config = load_inference_config(config) if config else read_embedded_config(checkpoint)
        classes = checkpoint.classes
        if classes is None:
            if not self.config.data.get('classes'):
                raise UserError(f'{checkpoint.path} does not name its classes.')
            classes = validate_class_names('data.classes', self.config.data.classes)
        with torch.random.fork_rng([]):  # Constructing a layer draws its initial weights.
            self.model = load_for_inference(checkpoint, self.config, classes, device)
            self.refiners = load_refiners(self.model, checkpoint) if refine else {}
        self.checkpoint, self.classes = Path(checkpoint.path), classes
        self.is_training_checkpoint = checkpoint.is_native
        self.scale, self.intensity_range = tuple(self.config.data.scale), self.model.intensity_range
        self.role = validate_choice('model', model or self.model.semi_test_cfg['predict_on'], ROLES)
        self.tiling = parse_tiling(self.config.data.get('tiling'))
        self.training_image_size = checkpoint.meta.get('image_size')
        self.score_thresholds = read_score_thresholds(checkpoint, self.role)
        if 'export' in checkpoint.meta:
            self._apply_export_metadata(checkpoint.meta['export'])
        if refine:  # The thresholds were chosen on the detector's own scores.
            self.score_thresholds = None
        self._feature_cache = FeatureCache(DEFAULT_CACHE_DIRECTORY, max_bytes=0)  # read-only

    @property
    def device(self) -> str:
        return str(self.model.data_preprocessor.device)

    def _detect_batch(self, images: Sequence[np.ndarray]) -> list[Detections]:
        # Padding changes the boxes, so only images of equal padded size share a forward pass.
        groups, divisor = defaultdict(list), self.model.data_preprocessor.pad_size_divisor
        for index, image in enumerate(images):
            size = compute_resized_size(image, self.scale)
            groups[tuple(-(-side // divisor) for side in size)].append(index)
        results: dict[int, Detections] = {}
        for indices in groups.values():
            batch = [images[index] for index in indices]
            results.update(zip(indices, detect_arrays(self.model, self.scale, self.role, batch)))
        return [results[index] for index in range(len(images))]

    def _refine_boxes(self, image: np.ndarray, detections: Detections) -> Detections:
        if not self.refiners:
            return detections
        return apply_refiners(self.refiners, self._feature_cache, image, detections)
