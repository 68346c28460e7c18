"""Filters, which select the teacher's pseudo boxes that train the student."""

from mmssod.models.filters.base import Filter
from mmssod.models.filters.jitter import JitterFilter
from mmssod.models.filters.nesting import NestingFilter
from mmssod.models.filters.presence import PresenceFilter
from mmssod.models.filters.self_thresholds import SelfThresholdFilter
from mmssod.models.filters.thresholds import IoUFilter, ScoreFilter, SigmaFilter, SizeFilter

__all__ = [
    'Filter',
    'IoUFilter',
    'JitterFilter',
    'NestingFilter',
    'PresenceFilter',
    'ScoreFilter',
    'SelfThresholdFilter',
    'SigmaFilter',
    'SizeFilter',
]
