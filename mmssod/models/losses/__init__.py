"""Losses as pure tensor functions. Each is defined, and differentiable, on empty input."""

from mmssod.models.losses.detection import SoftmaxFocalLoss

__all__ = ['SoftmaxFocalLoss']
