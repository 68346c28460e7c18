"""Refiners: modules that fix the teacher's boxes with a pretrained model, before the filters."""

from mmssod.models.refiners.base import Features, Refiner
from mmssod.models.refiners.patch_classifier import PatchClassifierRefiner
from mmssod.models.refiners.sam import SamRefiner

__all__ = ['Features', 'PatchClassifierRefiner', 'Refiner', 'SamRefiner']
