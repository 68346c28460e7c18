"""The base class of loss terms, and validation of their arguments."""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor, nn

from mmssod.errors import UserError
from mmssod.models.component import Component
from mmssod.models.detectors.step import Step
from mmssod.structures.view import is_labeled_view
from mmssod.utils.validation import validate_number


def require_unlabeled_view(name: str, view: str) -> str:
    """Return `view`, or raise `UserError` for the parameter `name` if it is not unlabeled.

    Pseudo boxes can be mapped only to another view of the same unlabeled images.
    """
    if not isinstance(view, str) or is_labeled_view(view):
        raise UserError(
            f"{name} must name a view of the unlabeled images, such as 'strong', not {view!r}."
        )
    return view


def require_filter_set(name: str, set_name: str) -> str:
    """Return `set_name`, or raise `UserError` for the parameter `name` if it is not a string."""
    if not isinstance(set_name, str):
        raise UserError(
            f"{name} must name a set in model.filters, such as 'cls', not {set_name!r}."
        )
    return set_name


class Output(NamedTuple):
    """The result of a term. All `losses` are optimized, for any key; `stats` are logged."""

    losses: Mapping[str, Tensor]
    stats: Mapping[str, Tensor] = MappingProxyType({})


class Term(Component):
    """Computes losses from a step. It must not modify the step or call another term.

    Args:
        weight: multiplies all of the term's losses.
    """

    views: tuple[str, ...] = ()  # the views to load; 'name#2' is a second sample of 'name'
    sets: tuple[str, ...] = ()  # the filter sets that it reads
    min_score: float | None = None  # the lowest score of the unfiltered pseudo boxes it reads

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = validate_number(f"{type(self).__name__}'s weight", weight, 0)

    def is_active(self, views: Collection[str]) -> bool:
        """Return whether the term runs on a step with `views`. Burn-in has only labeled views."""
        return all(view in views for view in self.views)

    def prepare(self, step: Step) -> dict[str, Any]:
        """Reserve regions, so that those of all terms share one pass through the RoI head.

        `prepare` is called on every term before any `forward`.

        Returns:
            The keyword arguments for `forward`.
        """
        return {}

    def forward(self, step: Step, *args: Any, **kwargs: Any) -> Output:
        """Compute the unweighted losses, given the result of `prepare` as keyword arguments."""
        raise NotImplementedError

    def teacher_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        """Return the term's modules that have an EMA copy, as (student, teacher) pairs."""
        return []
