"""Necks that MMDetection lacks."""

from mmssod.models.necks.simple_feature_pyramid import SimpleFeaturePyramid

__all__ = ['SimpleFeaturePyramid']
