"""OCL: object-wise contrastive learning between two views of the unlabeled images."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine.dist import get_world_size
from torch import Tensor, nn

from mmssod.errors import UserError
from mmssod.models.adapters import Adapter
from mmssod.models.component import DetectorInfo
from mmssod.models.detectors.step import Step
from mmssod.models.heads.projection import build_prediction_head, build_projection_head
from mmssod.models.losses.contrast import compute_pair_weights, object_contrastive_loss
from mmssod.models.terms.base import Output, Term, require_unlabeled_view
from mmssod.structures import box_ops
from mmssod.structures.boxes import Regions
from mmssod.utils.distributed import all_gather_rows
from mmssod.utils.validation import validate_number


@MODELS.register_module()
class ObjectContrast(Term):
    """OCL (Eq. 3-5): contrasts student embeddings in one view with the teacher's in another.

    Args:
        weight: lambda_ocl.
        pair: the two views.
        min_score: the objects are the teacher's detections above this score.
        pair_score: T_cont. Two objects of one class are a positive pair if both scores exceed it; 1
            gives self-supervised contrast.
        temperature: tau.
        jitter: the maximum shift of each coordinate, as a fraction of the box's side.
        symmetric: Eq. 5. If False, the student runs only on the first view, which saves two passes.
        include_own_key: add the positive to the denominator of Eq. 4, as InfoNCE does.
        hidden_channels: the hidden size of the projection and prediction heads.
        channels: their output size.
    """

    needs = ('embeddings',)
    min_score: float

    def __init__(
        self,
        weight: float = 0.1,
        pair: tuple[str, str] = ('strong', 'strong#2'),
        min_score: float = 0.1,
        pair_score: float = 0.7,
        temperature: float = 0.07,
        jitter: float = 0.06,
        symmetric: bool = True,
        include_own_key: bool = False,
        hidden_channels: int = 2048,
        channels: int = 128,
    ) -> None:
        super().__init__(weight)
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise UserError(f"ObjectContrast's pair must name two views, not {pair!r}.")
        self.pair = tuple(require_unlabeled_view("ObjectContrast's pair", view) for view in pair)
        self.views = ('weak', *pair)
        self.min_score = validate_number('min_score', min_score, 0, 1)
        self.pair_score = validate_number('pair_score', pair_score, 0, 1)
        self.temperature = validate_number('temperature', temperature, 1e-4)
        self.jitter = validate_number('jitter', jitter, 0, 0.5)
        self.directions = [self.pair, self.pair[::-1]] if symmetric else [self.pair]
        self.include_own_key = include_own_key
        self.hidden_channels, self.channels = hidden_channels, channels

    def setup(self, detector: DetectorInfo) -> None:
        assert detector.embedding_size is not None
        self.projector = build_projection_head(
            detector.embedding_size, self.hidden_channels, self.channels
        )
        self.predictor = build_prediction_head(self.channels, self.hidden_channels)
        self.teacher_projector = deepcopy(self.projector).requires_grad_(False)

    def teacher_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.projector, self.teacher_projector)]

    def prepare(self, step: Step) -> dict[str, Any]:
        first_boxes, second_boxes = (step.pseudo(view) for view in self.pair)
        objects = first_boxes.where(
            second_boxes.valid & (first_boxes.scores > self.min_score)
        ).regions()

        def reserve_jittered_regions(adapter: Adapter, view: str) -> tuple[Adapter, Regions]:
            xyxy = step.pseudo(view).xyxy[objects.images, objects.rows]
            noise = torch.empty_like(xyxy).uniform_(-self.jitter, self.jitter)
            regions = replace(objects, xyxy=xyxy + noise * box_ops.get_coordinate_scales(xyxy))
            return adapter, adapter.reserve(regions)

        return {
            'queries': [
                reserve_jittered_regions(step.student(view), view) for view, _ in self.directions
            ],
            'keys': [
                reserve_jittered_regions(step.teacher(view), view) for _, view in self.directions
            ],
            'labels': objects.labels,
            'scores': first_boxes.scores[objects.images, objects.rows],
        }

    def forward(
        self,
        step: Step,
        queries: list[tuple[Adapter, Regions]],
        keys: list[tuple[Adapter, Regions]],
        labels: Tensor,
        scores: Tensor,
    ) -> Output:
        def embed_all(sources: list[tuple[Adapter, Regions]]) -> Tensor:
            return torch.cat([adapter.embed(regions) for adapter, regions in sources])

        num_objects, num_directions = len(labels), len(self.directions)
        query_vectors = self.predictor(self.projector(embed_all(queries))).split(
            [num_objects] * num_directions
        )
        key_vectors = self.teacher_projector(embed_all(keys)).split([num_objects] * num_directions)
        # Labels, scores and each direction's keys are concatenated to need only one all-gather.
        gathered, rank_offset = all_gather_rows(
            torch.cat([labels[:, None], scores[:, None], *key_vectors], 1)
        )
        matching_key_indices = torch.arange(
            rank_offset, rank_offset + num_objects, device=labels.device
        )
        weights = compute_pair_weights(
            gathered[:, 0], gathered[:, 1], matching_key_indices, self.pair_score
        )
        losses = [
            object_contrastive_loss(
                query, key, weights, matching_key_indices, self.temperature, self.include_own_key
            )
            for query, key in zip(query_vectors, gathered[:, 2:].split(self.channels, dim=1))
        ]
        # DDP averages gradients over ranks, so this scaling gives the mean over all objects.
        loss = torch.cat(losses).sum() * get_world_size() / (num_directions * max(len(gathered), 1))
        objects_per_image = torch.full(
            (), num_objects / len(step.views['weak']), device=loss.device
        )
        return Output({'': loss}, {'objects': objects_per_image})
