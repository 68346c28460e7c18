"""The state of one training iteration, computed lazily and cached."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mmssod.errors import UserError
from mmssod.models.adapters import Adapter
from mmssod.models.refiners.table import RefinedBatch
from mmssod.structures import box_ops
from mmssod.structures.boxes import AnyRegions, Boxes
from mmssod.structures.view import View
from mmssod.utils.validation import format_suggestion

if TYPE_CHECKING:
    from mmssod.models.detectors.teacher_student import TeacherStudent


class Step:
    """The views of one batch, both models' forward passes, and the pseudo boxes.

    Attributes:
        iteration: the number of optimizer steps before this one.
        is_last_batch: False while gradients are still being accumulated.
        stats: logged statistics: the pseudo boxes per image that remain after each filter.
    """

    def __init__(
        self,
        model: 'TeacherStudent',
        views: Mapping[str, View],
        iteration: int = 0,
        is_last_batch: bool = True,
        dtype: torch.dtype = torch.float32,
        refined: RefinedBatch | None = None,
    ) -> None:
        self.views = views
        self.iteration = iteration
        self.is_last_batch = is_last_batch
        self.stats: dict[str, Tensor] = {}
        self._model = model
        self._dtype = dtype
        self._refined = refined
        self._adapters: dict[tuple[str, View], Adapter] = {}
        self._pseudo_boxes: dict[tuple[str, str | None], Boxes] = {}

    def student(self, view: str | View) -> Adapter:
        """Return the student's adapter for a view name, or for a `View` that a term created."""
        return self._get_adapter('student', view)

    def teacher(self, view: str | View) -> Adapter:
        """Return the teacher's adapter for a view name or a `View`."""
        return self._get_adapter('teacher', view)

    def annotations(self, view: str = 'labeled') -> Boxes:
        """Return the ground-truth boxes in the coordinates of a labeled view."""
        boxes = self._get_view(view).boxes
        assert boxes is not None, f'{view} is not a labeled view'
        return boxes

    def original_annotations(self) -> Boxes:
        """Return the ground-truth boxes before any cropping, for counting objects."""
        boxes = self._get_view('labeled').originals
        assert boxes is not None
        return boxes

    def pseudo(self, view: str, name: str | None = None) -> Boxes:
        """Return the pseudo boxes of filter set `name` in `view`; for None, all the candidates."""
        if (view, name) not in self._pseudo_boxes:
            if view != 'weak':
                target = self._get_view(view)
                matrices = self._get_view('weak').get_transforms_to(target)
                boxes = self.pseudo('weak', name).transform(
                    matrices, target.sizes, target.min_visible
                )
            else:
                boxes = self._candidates if name is None else self._apply_filters(name)
            self._pseudo_boxes[view, name] = boxes
        return self._pseudo_boxes[view, name]

    def carry(self, regions: AnyRegions, source: str, target: str) -> AnyRegions:
        """Transform `regions` from the view `source` to the view `target`, and clip them."""
        matrices = self._get_view(source).get_transforms_to(self._get_view(target))[regions.images]
        xyxy = box_ops.transform_boxes(regions.xyxy, matrices)
        return replace(
            regions, xyxy=box_ops.clip_boxes(xyxy, self._get_view(target).sizes[regions.images])
        )

    def _get_view(self, name: str) -> View:
        if name not in self.views:
            raise UserError(
                f"A term read the view '{name}' without listing it in its `views`. "
                + format_suggestion(name, self.views)
            )
        return self.views[name]

    def _get_adapter(self, role: str, view: str | View) -> Adapter:
        key = (role, self._get_view(view) if isinstance(view, str) else view)
        if key not in self._adapters:
            detector = getattr(self._model, role)
            self._adapters[key] = self._model.adapter(detector, key[1], self._dtype)
            self._adapters[key].compiled_features = self._model.compiled_features
        return self._adapters[key]

    @cached_property
    def _candidates(self) -> Boxes:
        model = self._model
        detect = partial(self.teacher('weak').detect, model.min_score)
        if self._refined is None:
            boxes = detect()
        else:
            has_extras = bool({'sigmas', 'ious'} & model.adapter.get_capabilities(model.teacher))
            boxes = self._refined.get_candidates(self._get_view('weak'), detect, has_extras)
        self.stats['kept/candidates'] = boxes.valid.sum() / len(boxes.valid)
        return boxes

    @torch.no_grad()
    def _apply_filters(self, name: str) -> Boxes:
        boxes = self._candidates
        for filter_name, box_filter in self._model.filters[name].items():
            boxes = boxes.where(box_filter(self, boxes))
            self.stats[f'kept/{name}.{filter_name}'] = boxes.valid.sum() / len(boxes.valid)
        per_class = boxes.scores.new_zeros(self._model.num_classes)
        per_class.index_add_(0, boxes.labels.flatten(), boxes.valid.flatten().float())
        self.stats[f'per_class/{name}'] = per_class / len(boxes.valid)
        return boxes
