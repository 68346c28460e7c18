"""Advice on `model.filters` that names a parameter which the run's filters have."""

from collections.abc import Mapping
from typing import Any

from mmssod.utils.containers import drop_none_values

# By filter type: its main parameter, and whether a higher value keeps fewer boxes.
SCORE_FILTER_PARAMETERS = {
    'ScoreFilter': ('thr', True),
    'PresenceFilter': ('floor', True),
    'SelfThresholdFilter': ('share', False),
}
FILTER_PARAMETERS = {
    **SCORE_FILTER_PARAMETERS,
    'IoUFilter': ('thr', True),
    'JitterFilter': ('thr', False),
    'SigmaFilter': ('thr', False),
    'SizeFilter': ('min_side', True),
    'NestingFilter': ('min_cover', False),
}


def describe_filter_change(
    filters: Mapping[str, Any] | None, set_name: str, stricter: bool, blocking_filter: str = ''
) -> str:
    """Return a phrase such as 'raise model.filters.cls.score.thr (now 0.7)'.

    Args:
        filters: The config's `model.filters`.
        set_name: The set to change.
        stricter: Whether it should keep fewer boxes.
        blocking_filter: The name of a filter that no box passes, to change it instead of the set's
            first filter of scores.

    Returns:
        The phrase, or '' if the set has no filter with a known parameter.
    """
    for name, cfg in drop_none_values((filters or {}).get(set_name)).items():
        filter_type = str(cfg.get('type')).rpartition('.')[2]
        parameters = FILTER_PARAMETERS if blocking_filter else SCORE_FILTER_PARAMETERS
        if filter_type in parameters and blocking_filter in ('', name):
            parameter, is_higher_stricter = parameters[filter_type]
            if blocking_filter and parameter == 'share':  # A quota alone never rejects every box.
                parameter, is_higher_stricter = 'floor', True
            action = 'raise' if stricter == is_higher_stricter else 'lower'
            value = f' (now {cfg[parameter]})' if parameter in cfg else ''
            return f'{action} model.filters.{set_name}.{name}.{parameter}{value}'
    return ''
