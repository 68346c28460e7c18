"""The supervised baseline of a config. This module does not import mmengine."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mmssod.utils.containers import drop_none_values

if TYPE_CHECKING:
    from mmengine.config import Config


def is_baseline(model_cfg: Mapping[str, Any]) -> bool:
    """Return whether the model trains on labeled images only."""
    terms = (model_cfg.get('terms') or {}).values()
    return {term.get('type') for term in terms if term} == {'LabeledDetection'}


def convert_to_baseline(cfg: 'Config') -> None:
    """Convert `cfg` in place to its supervised baseline: same labels, views, steps and EMA."""
    terms = drop_none_values(cfg.model.terms).items()
    cfg.model.terms = {name: term for name, term in terms if term.get('type') == 'LabeledDetection'}
    cfg.model.filters = None
    cfg.model.pop('refiners', None)
    cfg.model.pop('pseudo_labeler', None)
    cfg.pop('screening', None)
    cfg.pop('refinement', None)
