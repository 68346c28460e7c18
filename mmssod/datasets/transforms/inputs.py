"""Construction of the input of a transform pipeline."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def make_pipeline_input(image: np.ndarray, scale: Sequence[int]) -> dict[str, Any]:
    """Return the pipeline input for an (H, W, 3) image, with an identity `homography_matrix`."""
    return dict(
        img=image,
        img_shape=image.shape[:2],
        ori_shape=image.shape[:2],
        homography_matrix=np.eye(3),
        base_scale=scale,
        batch_draw=0.0,
    )
