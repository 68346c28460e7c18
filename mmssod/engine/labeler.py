"""The external labeler: a frozen detector that replaces the teacher as the source of boxes."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from mmengine.structures import InstanceData

from mmssod.data.classes import find_classes
from mmssod.engine.detector import Detector
from mmssod.errors import UserError
from mmssod.models import Refiner
from mmssod.models.component import DetectorInfo
from mmssod.models.refiners import Features
from mmssod.utils.validation import validate_keys

CONFIG_KEY = 'model.pseudo_labeler'
MIN_SCORE = 0.05


class PseudoLabeler(Refiner):
    """The first refiner of a round. It replaces the boxes of all classes that its detector has.

    The detector is a plain attribute, so it stays outside `state_dict`, DDP and the optimizer.

    Args:
        cfg: `checkpoint`, and optionally `config` and `model`, as for `mmssod.load`.
        classes: the run's class names, which are matched to the detector's by name.
        device: where the detector runs.
    """

    def __init__(
        self, cfg: Mapping[str, Any], classes: Sequence[str], device: torch.device
    ) -> None:
        super().__init__()
        if not isinstance(cfg, Mapping) or not cfg.get('checkpoint'):
            raise UserError(f'{CONFIG_KEY} must be dict(checkpoint=RUN_OR_FILE), not {cfg!r}.')
        validate_keys(CONFIG_KEY, cfg, ('checkpoint', 'config', 'model'))
        try:
            self.detector = Detector(
                cfg['checkpoint'], cfg.get('config'), cfg.get('model'), str(device)
            )
        except UserError as error:
            raise UserError(f'{CONFIG_KEY} cannot be loaded: {error}') from error
        # For each of the detector's classes, its index among the run's classes, or -1.
        self.label_map = torch.from_numpy(find_classes(self.detector.classes, classes)).to(device)
        self.setup(DetectorInfo(len(classes), None))
        self.enabled_classes = torch.isin(torch.arange(len(classes), device=device), self.label_map)
        if not self.enabled_classes.any():
            raise UserError(
                f"{CONFIG_KEY} has none of the data's classes ({', '.join(classes)}); its classes "
                f'are {", ".join(self.detector.classes)}. Fine-tune it on the labeled images first.'
            )
        with open(self.detector.checkpoint, 'rb') as file:
            digest = hashlib.file_digest(file, 'sha256')
        detector = self.detector
        settings = detector.role, detector.scale, detector.tiling, detector.config['model']
        digest.update(repr(settings).encode())
        self._cache_key = f'{type(self).__name__}/{digest.hexdigest()}'

    def get_cache_key(self) -> str:
        return self._cache_key

    def encode(self, image: np.ndarray) -> Features:
        prediction = self.detector.detect_images([image])[0]
        prediction = prediction[prediction.scores >= MIN_SCORE]
        return dict(
            bboxes=torch.tensor(prediction.boxes / np.tile(image.shape[1::-1], 2)),
            # The cache is float16, in which scores near 1 would tie.
            logits=torch.tensor(prediction.scores).logit(eps=1e-7),
            labels=torch.tensor(prediction.labels),
        )

    def forward(self, features: Features, detections: InstanceData) -> InstanceData:
        labels = self.label_map[features['labels'].long()]
        scores = features['logits'].sigmoid()
        return InstanceData(bboxes=features['bboxes'], labels=labels, scores=scores)[labels >= 0]
