"""Box refinement with Segment Anything 2 (Ravi et al., 2024)."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmssod.errors import UserError
from mmssod.models.refiners.base import Features
from mmssod.models.refiners.pretrained import PretrainedRefiner
from mmssod.structures import box_ops
from mmssod.utils.validation import validate_integer, validate_number

FEATURE_STRIDES = (4, 8, 16)
INPUT_SIZE_DIVISOR = 32
MIN_COMPONENT_FRACTION = 0.02  # of the area of the mask's largest connected component
PROMPTS_PER_CALL = 16  # bounds the mask decoder's memory
POLYGON_GRID_SIZE = 256  # Each box's mask is resampled to a square grid with this side.
POLYGON_TOLERANCE = 1.5  # of the outline's simplification, in grid cells


def compute_mask_bounds(mask: np.ndarray) -> np.ndarray:
    """Return the normalized x1, y1, x2, y2 of a (H, W) boolean mask, without small components.

    An empty mask gives zeros.
    """
    components = cv2.connectedComponentsWithStats(mask.view(np.uint8))[2][1:]
    if not len(components):
        return np.zeros(4)
    areas = components[:, cv2.CC_STAT_AREA]
    corners, sizes = np.hsplit(components[areas >= MIN_COMPONENT_FRACTION * areas.max(), :4], 2)
    return np.concatenate([corners.min(0), (corners + sizes).max(0)]) / (mask.shape[::-1] * 2)


def compute_polygon(logits: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the outline of the largest region of a mask inside `box`, or else that of `box`.

    Args:
        logits: (H, W) float32, positive inside the mask.
        box: x1, y1, x2, y2, as fractions of the width and height.

    Returns:
        At least three vertices, shape (num_points, 2), as fractions of the width and height.
    """
    size, cell_size = np.array(logits.shape[::-1]), (box[2:] - box[:2]) / POLYGON_GRID_SIZE
    # The matrix maps a grid index to a logit index; both refer to cell centers.
    matrix = np.column_stack([np.diag(cell_size * size), (box[:2] + cell_size / 2) * size - 0.5])
    grid = cv2.warpAffine(
        logits,
        matrix,
        (POLYGON_GRID_SIZE, POLYGON_GRID_SIZE),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    mask = (grid > 0).view(np.uint8)
    if contours := cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        points = cv2.approxPolyDP(max(contours, key=cv2.contourArea), POLYGON_TOLERANCE, True)
        if len(points) >= 3:
            return box[:2] + (points[:, 0] + 0.5) * cell_size
    return box[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)


@MODELS.register_module()
class SamRefiner(PretrainedRefiner):
    """Replaces each box by the bounds of the mask that SAM 2 predicts with that box as a prompt.

    Args:
        checkpoint: a SAM 2 or 2.1 model; see `PretrainedRefiner`.
        input_size: images are resized to this square. SAM was trained at 1024.
        min_score: boxes at or below this score are left unchanged, to save time.
        min_iou: a box is left unchanged unless its IoU with the mask's bounds exceeds this.
    """

    def __init__(
        self,
        checkpoint: str = 'hf://facebook/sam2.1-hiera-tiny',
        input_size: int = 384,
        min_score: float = 0.2,
        min_iou: float = 0.3,
    ) -> None:
        super().__init__(checkpoint, validate_integer("SamRefiner's input_size", input_size, 128))
        if input_size % INPUT_SIZE_DIVISOR:
            raise UserError(
                f"SamRefiner's input_size must be a multiple of {INPUT_SIZE_DIVISOR}, such as 384, "
                f'not {input_size}.'
            )
        self.min_score = validate_number("SamRefiner's min_score", min_score, 0, 1)
        self.min_iou = validate_number("SamRefiner's min_iou", min_iou, 0, 1)

    def build_network(self, transformers: Any, directory: Path) -> nn.Module:
        config = transformers.Sam2Config.from_pretrained(directory)
        config.prompt_encoder_config.image_size = self.input_size
        sizes = [[self.input_size // stride] * 2 for stride in FEATURE_STRIDES]
        config.vision_config.backbone_feature_sizes = sizes
        return self.load_weights(transformers.Sam2Model, directory, config=config)

    def encode(self, image: np.ndarray) -> Features:
        pixels = self.preprocess(image, self.input_size, self.input_size)
        return dict(zip(map(str, FEATURE_STRIDES), self.network.get_image_embeddings(pixels)))

    def _predict_logits(self, features: Features, prompts: Tensor) -> Tensor:
        """Return the (N, 1, H, W) mask logits, at a quarter of `input_size`, for (N, 4) boxes."""
        return self.network(
            image_embeddings=[features[str(stride)] for stride in FEATURE_STRIDES],
            input_boxes=prompts[None] * self.input_size,
            multimask_output=False,
        ).pred_masks[0]

    def predict_polygons(self, features: Features, boxes: np.ndarray) -> list[np.ndarray]:
        """Return the outline of the object in each normalized box. See `compute_polygon`."""
        prompts = torch.tensor(boxes, dtype=torch.float32, device=self.enabled_classes.device)
        logits = (
            mask_logits
            for chunk in prompts.split(PROMPTS_PER_CALL)
            for mask_logits in self._predict_logits(features, chunk)[:, 0].cpu().numpy()
        )
        return list(map(compute_polygon, logits, boxes))

    def _predict_bounds(self, features: Features, prompts: Tensor) -> Tensor:
        logits = self._predict_logits(features, prompts)
        logits = F.interpolate(logits, size=self.input_size, mode='bilinear')
        masks = (logits[:, 0] > 0).cpu().numpy()
        return prompts.new_tensor(np.array([compute_mask_bounds(mask) for mask in masks]))

    def forward(self, features: Features, detections: InstanceData) -> InstanceData:
        boxes = detections.bboxes.clone()
        indices = (detections.scores > self.min_score).nonzero()[:, 0]
        for start in range(0, len(indices), PROMPTS_PER_CALL):
            rows = indices[start : start + PROMPTS_PER_CALL]
            bounds = self._predict_bounds(features, boxes[rows])
            is_consistent = box_ops.pairwise_iou(boxes[rows], bounds).diagonal() > self.min_iou
            boxes[rows] = torch.where(is_consistent[:, None], bounds, boxes[rows])
        return InstanceData(bboxes=boxes, labels=detections.labels, scores=detections.scores)
