"""Transferring the rows of class-specific layers from one list of classes to another."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mmssod.data.classes import find_classes

# PASCAL VOC's names for COCO's classes.
CLASS_SYNONYMS = dict(aeroplane='airplane', motorbike='motorcycle', sofa='couch', tvmonitor='tv')
# In a softmax, the mean class logit is far below the background's (by about 12 in DETR), even on
# objects. This fraction of the difference gives a new class a probability of a few percent.
NEW_CLASS_LOGIT_SCALE = 0.3


def find_source_classes(classes: Sequence[str], source_classes: Sequence[str]) -> np.ndarray:
    """Return the index of each class in `source_classes`, or -1.

    A name without a match is compared again without separators, and by its synonym.
    """

    def normalize_name(name: str) -> str:
        name = re.sub(r'[\s_-]', '', name.casefold())
        return CLASS_SYNONYMS.get(name, name)

    indices = find_classes(classes, source_classes)
    normalized = find_classes(
        [normalize_name(name) for name in classes],
        [normalize_name(name) for name in source_classes],
    )
    return np.where((indices >= 0) | np.isin(normalized, indices), indices, normalized)


def transfer_class_rows(
    name: str, source: Tensor, indices: np.ndarray, source_count: int, rows_per_class: int
) -> Tensor:
    """Return the weight or bias of a class-specific layer for other classes.

    A known class keeps its rows, and so do the background and objectness rows. A new class gets
    the mean over the source's classes: a class-agnostic box regressor or object score. In a
    softmax, that mean is moved toward the background row.

    Args:
        name: The tensor's key, which determines the order of its rows.
        source: Shape (rows_per_class * source_count + shared rows, ...).
        indices: The source index of each class, or -1; shape (classes,).
        source_count: The number of source classes.
        rows_per_class: The number of anchors in a dense head, or of values per class in a RoI head.
    """
    # A RoI head's rows are (class, value), and a dense head's are (anchor, class).
    is_class_major = 'roi_head.' in name
    shape = (-1, rows_per_class) if is_class_major else (rows_per_class, -1)
    rows = source.float().unflatten(0, shape).movedim(0 if is_class_major else 1, 0)
    # YOLOv3's box and objectness rows precede the classes; a background row follows them.
    start = len(rows) - source_count if '.convs_pred.' in name else 0
    leading, class_rows, trailing = rows.tensor_split([start, start + source_count])
    mean = class_rows.mean(0, keepdim=True)
    if len(trailing) == 1:
        mean = trailing.lerp(mean, NEW_CLASS_LOGIT_SCALE)
    rows = torch.cat([leading, torch.cat([class_rows, mean])[torch.from_numpy(indices)], trailing])
    return rows.movedim(0, 0 if is_class_major else 1).flatten(0, 1)
