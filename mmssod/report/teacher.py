"""The report's teacher inference, on small samples of the validation and unlabeled images."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from mmssod.data.detections import Detections
from mmssod.data.image_set import ImageSet
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.detector import Detector
from mmssod.engine.inference import iter_inference_views, unpack_boxes
from mmssod.engine.refinement import load_refined_box_table
from mmssod.engine.validation import Validator
from mmssod.errors import UserError
from mmssod.models import TeacherStudent, View
from mmssod.models.detectors.step import Step
from mmssod.models.refiners.table import RefinedBoxTable

# A sample has as many images as fit in `pixel_budget`, clipped to the two counts.
GALLERY_SAMPLE = dict(pixel_budget=3_000_000, min_count=4, max_count=12)
VALIDATION_SAMPLE = dict(pixel_budget=12_000_000, min_count=10, max_count=200)
MIN_DISPLAYED_SCORE = 0.3
# An additional filter set. It lowers the model's `min_score`, so that the gallery also shows
# rejected boxes that training would not decode.
DISPLAY_SET = '_gallery'


@dataclass(frozen=True)
class FilteredImage:
    """The teacher's candidate boxes on an unlabeled image, and each filter set's result."""

    path: str
    boxes: Detections
    rejected_by: dict[str, np.ndarray]  # by set: each box's first failed filter, or '' if kept


def _sample_indices(
    total: int, scale: tuple[int, ...], pixel_budget: int, min_count: int, max_count: int
) -> np.ndarray:
    """Sample with a fixed seed, so that runs on the same data show the same images."""
    count = np.clip(pixel_budget // np.prod(scale), min_count, max_count)
    return np.sort(np.random.RandomState(0).permutation(total)[:count])


def detect_on_sample(detector: Detector, val: ImageSet) -> tuple[ImageSet, Detections]:
    """Return a sample of the validation images, and the teacher's detections on it."""
    images = val.select(_sample_indices(len(val), detector.scale, **VALIDATION_SAMPLE))
    validator = Validator(detector.model, images, detector.config, 'teacher')
    validator.evaluate()
    return images, validator.detections['teacher']


def _restore_filters(detector: Detector, checkpoint: Checkpoint) -> None:
    """Build the run's filters and load their state. Its terms may be user code, and are omitted."""
    model, display_filter_cfg = detector.model, dict(type='ScoreFilter', thr=MIN_DISPLAYED_SCORE)
    filters: Any = model.build_filters(
        {
            **(detector.config.model.get('filters') or {}),
            DISPLAY_SET: dict(score=display_filter_cfg),
        }
    )
    state = {
        key.removeprefix('filters.'): value
        for key, value in checkpoint.weights.items()
        if key.startswith('filters.')
    }
    # Not `model.load_state_dict`: MMDetection's SemiBaseDetector renames all keys of a state dict
    # that has no teacher or student weights, so the filters would keep their initial state.
    try:
        filters.load_state_dict(state)
    except RuntimeError as error:
        raise UserError(
            f'The filter state in {checkpoint.path} cannot be loaded: {error}'
        ) from None
    model.filters = filters.to(model.data_preprocessor.device).eval()


def _trace_filters(
    model: TeacherStudent,
    view: View,
    batch: Mapping[str, Any],
    iteration: int,
    table: RefinedBoxTable | None,
) -> tuple[Detections, dict[str, np.ndarray]]:
    """Run `Step.pseudo` on one image, and record each filter's mask with a forward hook."""
    refined_boxes = table.get_batch(batch['indices']) if table else None
    step = Step(model, {'weak': view}, iteration, refined=refined_boxes)
    candidates = step.pseudo('weak')
    masks: dict[torch.nn.Module, Tensor] = {}
    rejected_by = {}
    for set_name in (name for name in model.filters if name != DISPLAY_SET):
        filters = model.filters[set_name]
        with ExitStack() as hooks:
            for box_filter in filters.values():
                hooks.enter_context(
                    box_filter.register_forward_hook(
                        lambda module, _, mask: masks.update({module: mask})
                    )
                )
            is_rejected = ~step.pseudo('weak', set_name).valid
        reasons = np.full(candidates.valid.shape, '', object)
        for filter_name, box_filter in reversed(list(filters.items())):
            reasons[(is_rejected & ~masks[box_filter]).cpu().numpy()] = filter_name
        rejected_by[set_name] = reasons[candidates.valid.cpu().numpy()]
    return unpack_boxes(replace(candidates, extras={}), view, batch)[0], rejected_by


def filter_sample(
    detector: Detector, checkpoint: Checkpoint, unlabeled: ImageSet
) -> list[FilteredImage]:
    """Apply the run's filters to a sample of `unlabeled`, resized but not augmented.

    Raises:
        UserError: if the filters cannot be restored, or no sampled image is readable.
    """
    _restore_filters(detector, checkpoint)
    model, scale, step = detector.model, detector.scale, checkpoint.meta['iter']
    table = load_refined_box_table(checkpoint.content.get('refinement'), unlabeled)
    candidate_indices = sorted(table.rows) if table and table.rows else range(len(unlabeled))
    indices = [
        candidate_indices[sample_index]
        for sample_index in _sample_indices(len(candidate_indices), scale, **GALLERY_SAMPLE)
    ]
    views = iter_inference_views(model, unlabeled.paths, scale, indices, 1, 0, lambda *_: None)
    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(0)  # JitterFilter is random.
        images = [
            FilteredImage(
                unlabeled.paths[batch['indices'][0]],
                *_trace_filters(model, view, batch, step, table),
            )
            for view, batch in tqdm(views, 'Gallery', len(indices), leave=False, disable=None)
        ]
    if not images:
        raise UserError(f'None of the {len(indices)} sampled unlabeled images is readable.')
    return images
