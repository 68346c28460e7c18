"""Backbones that MMDetection lacks."""

from mmssod.models.backbones.timm_backbone import TimmBackbone

__all__ = ['TimmBackbone']
