"""Heads that semi-supervised methods add to a detector."""

from mmssod.models.heads.fcos import UncertaintyFCOSHead
from mmssod.models.heads.quality import EdgeOffsetCoder, IoUBBoxHead, UncertaintyBBoxHead

__all__ = ['EdgeOffsetCoder', 'IoUBBoxHead', 'UncertaintyBBoxHead', 'UncertaintyFCOSHead']
