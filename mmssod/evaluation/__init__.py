"""Detection metrics. This package does not import PyTorch."""

from collections.abc import Mapping
from typing import Any

from mmssod.evaluation.bootstrap import paired_interval
from mmssod.evaluation.coco import CocoAP
from mmssod.evaluation.evaluator import EVALUATORS, Evaluator
from mmssod.evaluation.voc import VocAP

__all__ = ['EVALUATORS', 'CocoAP', 'Evaluator', 'VocAP', 'build_evaluator', 'paired_interval']


def build_evaluator(config: Mapping[str, Any]) -> Evaluator:
    """Build an evaluator from a `val_evaluator` config."""
    return EVALUATORS.build(config, 'val_evaluator')
