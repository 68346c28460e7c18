"""Closed-form classifiers of frozen patch features, fitted in constant memory."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmssod.data.image_set import ImageSet
from mmssod.models.refiners.patch_classifier import compute_coverage

FOLD_COUNT = 5
RIDGE_PENALTY = 1e-3  # per patch
PROTOTYPE_TEMPERATURE = 0.05
PRESENCE_PATCH_FRACTION = 0.04


def get_normalized_boxes(images: ImageSet, index: int) -> Tensor:
    """Return an image's (N, 4) boxes as fractions of its width and height."""
    return torch.tensor(
        images.boxes[images.get_rows(index)] / np.tile(images.sizes[index], 2)
    ).float()


def compute_class_coverage(images: ImageSet, index: int, grid_shape: torch.Size) -> Tensor:
    """Return the (classes, rows, columns) fraction of each patch within a class's boxes."""
    coverage = compute_coverage(get_normalized_boxes(images, index), *grid_shape)
    labels = torch.tensor(images.labels[images.get_rows(index)])
    totals = torch.zeros(len(images.classes), *grid_shape).index_add_(0, labels, coverage)
    return totals.clamp(max=1)


class OutOfFoldProbe:
    """Ridge regression of class coverage on patches, fitted without the predicted image's fold.

    Call `add` for all images before `predict`. Patches are (rows, columns, channels), and coverage
    is (classes, rows, columns).
    """

    def __init__(self) -> None:
        # By fold: X'[X Y], for the patches X with a constant column, and their coverage Y.
        self._moments: dict[int, Tensor] = {}
        self._weights: dict[int, Tensor] = {}

    def add(self, fold: int, patches: Tensor, coverage: Tensor) -> None:
        inputs = F.pad(patches.flatten(0, 1), (0, 1), value=1)
        moments = (inputs.T @ torch.cat([inputs, coverage.flatten(1).T], dim=1)).double()
        self._moments[fold] = moments + self._moments.get(fold, 0)

    def predict(self, fold: int, patches: Tensor) -> Tensor:
        """Return the estimated coverage, from 0 to 1."""
        if fold not in self._weights:
            moments = torch.stack(list(self._moments.values())).sum(0) - self._moments[fold]
            size = len(moments)
            gram, correlations = moments[:, :size], moments[:, size:]
            penalty = RIDGE_PENALTY * gram[-1, -1].clamp(min=1) * torch.eye(size)
            self._weights[fold] = torch.linalg.solve(gram + penalty, correlations).float()
        weights = self._weights[fold]
        return (patches @ weights[:-1] + weights[-1]).permute(2, 0, 1).clamp(0, 1)


class PrototypeProbe:
    """Assigns patches to the nearest class mean or the background's, for any class sizes.

    Call `add` for all labeled images first. The shapes are those of `OutOfFoldProbe`.
    """

    def __init__(self) -> None:
        self._sums, self._areas = torch.zeros(()), torch.zeros(())

    def add(self, patches: Tensor, coverage: Tensor) -> None:
        weights = torch.cat([coverage, 1 - coverage.amax(0, keepdim=True)]).flatten(1)
        self._sums = self._sums + weights @ patches.flatten(0, 1)
        self._areas = self._areas + weights.sum(1, keepdim=True)

    def estimate_presence(self, patches: Tensor) -> Tensor:
        """Return each class's peak probability, times its area relative to the largest class's.

        The second factor suppresses chance matches on the objects of another class.
        """
        center = self._sums.sum(0) / self._areas.sum()
        prototypes = F.normalize(self._sums - self._areas * center)
        logits = F.normalize(patches.flatten(0, 1) - center) @ prototypes.T / PROTOTYPE_TEMPERATURE
        probabilities = logits.masked_fill(self._areas.T == 0, -torch.inf).softmax(1)[:, :-1]
        count = max(round(PRESENCE_PATCH_FRACTION * len(probabilities)), 1)
        areas = probabilities.mean(0)
        return probabilities.topk(count, dim=0).values.mean(0) * areas / areas.max().clamp(min=1e-9)
