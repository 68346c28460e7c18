"""The teacher-student wrapper. A method is the set of filters and terms in its config."""

from collections.abc import Mapping
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import torch
from mmdet.models import BaseDetector, SemiBaseDetector
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmssod.config.builder import build_from_registry
from mmssod.data.decoding import DEFAULT_INTENSITY_RANGE, IntensityRange
from mmssod.errors import UserError
from mmssod.models.adapters import CAPABILITIES, get_adapter_class
from mmssod.models.component import Component, DetectorInfo
from mmssod.models.detectors.compilation import CompiledFeatures
from mmssod.models.detectors.detector_config import set_num_classes
from mmssod.models.detectors.step import Step
from mmssod.models.filters import Filter
from mmssod.models.layers.fused import fuse_conv_bn, precompute_folded_weights
from mmssod.models.refiners import Refiner
from mmssod.models.terms import Output, Term
from mmssod.structures.boxes import Boxes
from mmssod.structures.view import View
from mmssod.utils.containers import drop_none_values
from mmssod.utils.device import make_device_tensor
from mmssod.utils.validation import (
    format_suggestion,
    validate_choice,
    validate_keys,
    validate_number,
)

ROLES = ('teacher', 'student')


def _get_active_autocast_dtype(device: torch.device) -> torch.dtype:
    is_enabled = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_enabled else torch.float32


def _make_input_contiguous(backbone: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (inputs[0].contiguous(), *inputs[1:])


@MODELS.register_module()
class TeacherStudent(SemiBaseDetector):
    """A student detector, its EMA teacher, and the terms that train the student.

    Args:
        detector: any MMDetection detector's config.
        terms: the loss terms, by name. None removes one.
        filters: the sets of pseudo boxes by name, each a dict of filters by name.
        burn_in: optimizer steps on labeled images only, during which the teacher is a copy.
        num_classes: filled in from the data by `mmssod train`.
        semi_test_cfg: `predict_on` is 'teacher' or 'student'.
        channels_last: keep convolutions' weights and activations in that memory format.
        recompute_above: a ResNet stage whose input exceeds this many megabytes runs again in the
            backward pass, to save memory. By default 32 on a CPU, and never on a GPU.
        refiners: the box refiners by name, applied in order before the filters.
        pseudo_labeler: the arguments of a frozen model that replaces the teacher as the source of
            pseudo boxes. The runner loads it; see `PseudoLabeler`.
        triton_kernels: on a CUDA device, run Faster R-CNN's RoIAlign and NMS as Triton kernels,
            which need no host synchronization.
    """

    teacher_age: Tensor
    # How image files are decoded for these weights. Checkpoints store it in `meta`.
    intensity_range: IntensityRange = DEFAULT_INTENSITY_RANGE
    # The training loop sets it from the config's `compile`. Inference does not use it.
    compiled_features: CompiledFeatures | None = None
    # These are ModuleDicts, which have no generic type.
    terms: Mapping[str, Term]
    filters: Mapping[str, Mapping[str, Filter]]
    refiners: Mapping[str, Refiner]

    def __init__(
        self,
        detector: Mapping[str, Any],
        terms: Mapping[str, Any],
        filters: Mapping[str, Any] | None = None,
        burn_in: int = 0,
        num_classes: int | None = None,
        semi_test_cfg: Mapping[str, Any] | None = None,
        channels_last: bool = True,
        recompute_above: float | None = None,
        refiners: Mapping[str, Any] | None = None,
        pseudo_labeler: Mapping[str, Any] | None = None,
        triton_kernels: bool = False,
    ) -> None:
        detector, self.num_classes = set_num_classes(detector, num_classes)
        semi_test_cfg = ConfigDict({'predict_on': 'teacher', **(semi_test_cfg or {})})
        validate_keys('model.semi_test_cfg', semi_test_cfg, ['predict_on'])
        validate_choice('model.semi_test_cfg.predict_on', semi_test_cfg['predict_on'], ROLES)
        # SemiBaseDetector would build and initialize a second detector; a copy is faster.
        BaseDetector.__init__(self, data_preprocessor=detector['data_preprocessor'])
        self.semi_test_cfg = semi_test_cfg
        self.student = build_from_registry(MODELS, detector, 'model.detector', BaseDetector)
        if self.student.with_mask:
            raise UserError('model.detector predicts masks, but only boxes are trained: remove '
                            'its mask head.')  # fmt: skip
        fuse_conv_bn(self.student, recompute_above)
        is_deformable = any('DeformConv' in type(m).__name__ for m in self.student.modules())
        # mmcv's deformable convolutions accept only the contiguous memory format.
        if channels_last and not is_deformable:
            self.student.to(memory_format=torch.channels_last)
        else:
            self.student.backbone.register_forward_pre_hook(_make_input_contiguous)
        self.student.use_triton = triton_kernels  # Its adapter reads this.
        self.teacher = deepcopy(self.student)
        self.freeze(self.teacher)
        # The number of student states in the EMA, which determines its warm-up.
        self.register_buffer('teacher_age', torch.ones((), dtype=torch.long))

        self.burn_in = validate_number('model.burn_in', burn_in, 0)
        self.adapter = get_adapter_class(self.student)
        self.terms = self._build_components(terms, 'model.terms', Term)
        self.filters = self.build_filters(filters)
        self.refiners = self.build_refiners(refiners)
        self.pseudo_labeler_cfg = pseudo_labeler
        self._validate_components()

    def build_filters(self, cfgs: Mapping[str, Any] | None) -> Any:
        """Build a config's `filters`, and validate them against the detector's capabilities."""
        return nn.ModuleDict(
            {
                name: self._build_components(filter_set, f'model.filters.{name}', Filter)
                for name, filter_set in drop_none_values(cfgs).items()
            }
        )

    def build_refiners(self, cfgs: Mapping[str, Any] | None) -> Any:
        """Build a config's `refiners`, without loading their pretrained networks."""
        return self._build_components(cfgs, 'model.refiners', Refiner)

    def _build_components(
        self, cfgs: Mapping[str, Any] | None, config_key: str, base_class: type
    ) -> Any:
        capabilities = self.adapter.get_capabilities(self.student)
        embedding_size = (
            self.adapter.get_embedding_size(self.student) if 'embeddings' in capabilities else None
        )
        components = nn.ModuleDict()
        for name, cfg in drop_none_values(cfgs).items():
            component: Component = build_from_registry(
                MODELS, cfg, f'{config_key}.{name}', base_class
            )
            for missing in (
                capability for capability in component.needs if capability not in capabilities
            ):
                raise UserError(
                    f'{config_key}.{name} ({type(component).__name__}) needs '
                    f'{CAPABILITIES[missing]}, and this {type(self.student).__name__} does not '
                    'offer that: change the detector, or change or remove this entry.'
                )
            component.setup(DetectorInfo(self.num_classes, embedding_size))
            components[name] = component
        return components

    def _validate_components(self) -> None:
        if not any(set(term.views) == {'labeled'} for term in self.terms.values()):
            raise UserError(
                'No term learns from the labeled images: add LabeledDetection to model.terms.'
            )
        for name, term in self.terms.items():
            for missing in (set_name for set_name in term.sets if set_name not in self.filters):
                raise UserError(
                    f"model.terms.{name} reads the set '{missing}', which model.filters lacks. "
                    + format_suggestion(missing, self.filters)
                )
        used_sets = {name for term in self.terms.values() for name in term.sets}
        for unused_name in (name for name in self.filters if name not in used_sets):
            raise UserError(
                f'No term reads model.filters.{unused_name}: name it in a term, such as '
                f"terms.pseudo.reg='{unused_name}', or set it to None."
            )
        for head in (
            module for module in self.student.modules() if hasattr(module, 'quality_name')
        ):
            if head.quality_name not in self.adapter.get_capabilities(self.student):
                raise UserError(
                    f'{type(head).__name__} would not be trained in this detector: it needs '
                    'the standard Faster R-CNN or FCOS around it, with plain NMS.'
                )

    @property
    def views(self) -> list[str]:
        """The names of the views that the data loader must produce."""
        return list(dict.fromkeys(view for term in self.terms.values() for view in term.views))

    @property
    def min_score(self) -> float:
        """The lowest score that any term needs: the threshold of the teacher's single NMS."""
        min_scores = [term.min_score for term in self.terms.values() if term.min_score is not None]
        for filter_set in self.filters.values():
            min_scores.append(
                max((box_filter.min_score for box_filter in filter_set.values()), default=0.0)
            )
        return min(min_scores, default=0.0)

    def teacher_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        """Return the (student, teacher) pair of every module that has an EMA copy."""
        term_pairs = [pair for term in self.terms.values() for pair in term.teacher_pairs()]
        return [(self.student, self.teacher), *term_pairs]

    def init_weights(self) -> None:
        self.student.init_weights()
        for student, teacher in self.teacher_pairs():
            teacher.load_state_dict(student.state_dict())

    def train(self, mode: bool = True) -> 'TeacherStudent':
        super().train(mode)
        for _, teacher in self.teacher_pairs():
            teacher.eval()
        return self

    def loss(self, batch: Mapping[str, Any], data_samples: None = None) -> Output:
        """Return the weighted losses and the statistics of one batch from `ViewDataset`."""
        device = self.data_preprocessor.device
        dtype = _get_active_autocast_dtype(device)
        compiled = self.compiled_features
        # Adapters turn autocast back on around the networks, so geometry and losses stay float32.
        with torch.autocast(device.type, enabled=False), ExitStack() as stack:
            if compiled is not None:
                compiled.start_batch(self.student)
            else:
                for role in ROLES if 'weak' in batch['views'] else ['student']:
                    stack.enter_context(precompute_folded_weights(getattr(self, role), dtype))
            canvas_step = compiled.canvas_step if compiled else 0
            views = {
                name: View.from_batch(arrays, self.data_preprocessor, canvas_step)
                for name, arrays in batch['views'].items()
            }
            step = Step(
                self, views, batch['iteration'], batch['is_last_batch'], dtype, batch.get('refined')
            )
            return self.run_terms(step)

    def run_terms(self, step: Step) -> Output:
        terms = {name: term for name, term in self.terms.items() if term.is_active(step.views)}
        if 'weak' in step.views:
            # The teacher runs first, so that its activations are freed before the student's exist.
            for name in self.filters:
                step.pseudo('weak', name)
        prepared = {name: term.prepare(step) for name, term in terms.items()}
        losses, stats = {}, {}
        for name, term in terms.items():
            output = term(step, **prepared[name])
            for key, loss in output.losses.items():
                losses[f'{name}.{key}' if key else name] = term.weight * loss
            stats.update({f'{name}.{key}': value.detach() for key, value in output.stats.items()})
        return Output(losses, {**step.stats, **stats})

    @torch.no_grad()
    def detect(self, view: View, role: str | None = None) -> Boxes:
        """Return the detections of `role` (by default `predict_on`) in the view's coordinates."""
        device = view.images.device
        detector = getattr(self, role or self.semi_test_cfg['predict_on'])
        adapter = self.adapter(detector, view, _get_active_autocast_dtype(device))
        with torch.autocast(device.type, enabled=False):
            return adapter.detect()

    def predict(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> SampleList:
        """MMDetection's interface. `pred_instances` also holds `sigmas` where the head has them."""
        shapes = [tuple(sample.img_shape) for sample in batch_data_samples]
        boxes = self.detect(View.from_images(batch_inputs, shapes))
        scale_factors = [tuple(sample.scale_factor) for sample in batch_data_samples]
        scales = make_device_tensor(scale_factors, batch_inputs, torch.float32)
        xyxy = boxes.xyxy / scales.tile(2)[:, None]
        columns = dict(bboxes=xyxy, labels=boxes.labels, scores=boxes.scores, **boxes.extras)
        for index, sample in enumerate(batch_data_samples):
            rows = {name: column[index][boxes.valid[index]] for name, column in columns.items()}
            sample.pred_instances = InstanceData(**rows)
        return batch_data_samples
