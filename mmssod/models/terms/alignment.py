"""MA-GCP: aligns the features of the student's RoIs with those of their matched pseudo boxes."""

from collections.abc import Collection
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor

from mmssod.models.component import DetectorInfo
from mmssod.models.detectors.step import Step
from mmssod.models.heads.projection import build_prediction_head, build_projection_head
from mmssod.models.losses import alignment
from mmssod.models.terms.base import Output, Term, require_filter_set
from mmssod.models.terms.prototypes import Prototypes
from mmssod.structures.boxes import Regions
from mmssod.utils.validation import validate_choice, validate_number


class Alignment(Term):
    """Pairs each pseudo box with the student's sampled RoIs that are matched to it.

    Args:
        weight: lambda_a.
        boxes: the filter set that provides the pseudo boxes.
        min_iou: the minimum IoU between a positive RoI and its box.
        reduction: 'image' sums over pairs and averages over images, as in the paper; 'pair'
            averages over pairs.
    """

    needs = ('embeddings', 'rois')
    views: tuple[str, ...] = ('weak', 'strong')

    def __init__(
        self,
        weight: float = 0.8,
        boxes: str = 'cls',
        min_iou: float = 0.5,
        reduction: str = 'image',
    ) -> None:
        super().__init__(weight)
        self.sets = (require_filter_set(f"{type(self).__name__}'s boxes", boxes),)
        self.min_iou = validate_number('min_iou', min_iou, 0, 1)
        self.reduction = validate_choice('reduction', reduction, ('image', 'pair'))

    def prepare(self, step: Step) -> dict[str, Any]:
        boxes, student = step.pseudo('strong', self.sets[0]), step.student('strong')
        student.sample(boxes)
        # The sampler may drop a box, so the boxes are reserved for the same RoI head pass.
        return {'objects': student.reserve(boxes.regions())}

    def forward(self, step: Step, objects: Regions) -> Output:
        boxes, student = step.pseudo('strong', self.sets[0]), step.student('strong')
        sample = student.sample(boxes)
        is_matched = (sample.rows >= 0) & (sample.ious >= self.min_iou) & ~sample.is_box
        (roi_indices,) = is_matched.nonzero(as_tuple=True)
        flat_box_indices = boxes.valid.flatten().cumsum(0).view_as(boxes.valid) - 1
        box_indices = flat_box_indices[sample.images[roi_indices], sample.rows[roi_indices]]
        roi_features = student.embed(sample).index_select(0, roi_indices)
        box_features = student.embed(objects)
        losses = self.compute_pair_losses(box_features, roi_features, box_indices, objects)
        num_images = len(boxes.valid)
        loss = losses.sum() / (num_images if self.reduction == 'image' else max(len(losses), 1))
        with torch.no_grad():
            stats = self.compute_stats(losses, box_features, box_indices, objects)
        return Output({'': loss}, {'pairs': is_matched.sum() / num_images, **stats})

    def compute_stats(
        self, losses: Tensor, box_features: Tensor, box_indices: Tensor, objects: Regions
    ) -> dict[str, Tensor]:
        """Return further scalars to log, from the result and arguments of `compute_pair_losses`."""
        return {}

    def compute_pair_losses(
        self, box_features: Tensor, roi_features: Tensor, box_indices: Tensor, objects: Regions
    ) -> Tensor:
        """Compute the alignment loss of each RoI.

        Args:
            box_features: the embeddings of the pseudo boxes, (boxes, C).
            roi_features: the embeddings of the matched RoIs, (RoIs, C).
            box_indices: the box matched to each RoI, (RoIs,).
            objects: the pseudo boxes, in the order of `box_features`.

        Returns:
            (RoIs,).
        """
        raise NotImplementedError


@MODELS.register_module()
class PrototypeAlignment(Alignment):
    """MA-GCP (Eq. 2-6): matches a RoI's similarities to the class prototypes with its box's.

    Args:
        keep: alpha of Eq. 3, the EMA decay of the prototypes.
        decay_absent: see `Prototypes`.
        similarity: 'cosine' (Eq. 9) or 'l2' (Eq. 10).
        temperature: divides the similarities; the paper has none.
        detach_target: whether to stop the gradient through the box's distribution.
    """

    views = ('labeled', 'weak', 'strong')

    def __init__(
        self,
        keep: float = 0.99,
        decay_absent: bool = True,
        similarity: str = 'cosine',
        temperature: float = 1.0,
        detach_target: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.keep = validate_number('keep', keep, 0, 1)
        self.decay_absent = decay_absent
        self.similarity = validate_choice('similarity', similarity, alignment.SIMILARITIES)
        self.temperature = validate_number('temperature', temperature, 1e-4)
        self.detach_target = detach_target

    def setup(self, detector: DetectorInfo) -> None:
        assert detector.embedding_size is not None
        sizes = (detector.num_classes, detector.embedding_size)
        self.prototypes = Prototypes(*sizes, self.keep, self.decay_absent)

    def is_active(self, views: Collection[str]) -> bool:
        return True  # The prototypes are updated during burn-in too.

    def prepare(self, step: Step) -> dict[str, Any]:
        regions = super().prepare(step) if 'strong' in step.views else {}
        if 'labeled' in step.views:
            regions['annotated'] = step.student('labeled').reserve(step.annotations().regions())
        return regions

    def forward(
        self, step: Step, objects: Regions | None = None, annotated: Regions | None = None
    ) -> Output:
        if annotated is not None:
            features = step.student('labeled').embed(annotated)
            self.prototypes.update(features, annotated.labels, commit=step.is_last_batch)
        return Output({}) if objects is None else super().forward(step, objects)

    def compute_pair_losses(
        self, box_features: Tensor, roi_features: Tensor, box_indices: Tensor, objects: Regions
    ) -> Tensor:
        vectors, class_mask = self.prototypes.get_vectors_and_mask()
        box_features = box_features.detach() if self.detach_target else box_features
        return alignment.prototype_alignment_loss(
            box_features,
            roi_features,
            box_indices,
            vectors,
            self.similarity,
            self.temperature,
            class_mask,
        )

    def compute_stats(
        self, losses: Tensor, box_features: Tensor, box_indices: Tensor, objects: Regions
    ) -> dict[str, Tensor]:
        """Return the mean KL divergence per pair: the loss without the box's own entropy."""
        entropies = self.compute_pair_losses(
            box_features, box_features[box_indices], box_indices, objects
        )
        return {'divergence': (losses - entropies).sum().clamp(min=0) / max(len(losses), 1)}


class ProjectedAlignment(Alignment):
    """The ablations of MA-GCP's Table 4, which compare projected features without prototypes."""

    def __init__(self, hidden_channels: int = 2048, channels: int = 128, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.hidden_channels, self.channels = hidden_channels, channels

    def setup(self, detector: DetectorInfo) -> None:
        assert detector.embedding_size is not None
        self.projector = build_projection_head(
            detector.embedding_size, self.hidden_channels, self.channels
        )

    def project_features(self, box_features: Tensor, roi_features: Tensor) -> tuple[Tensor, Tensor]:
        """Project both (N, C) inputs as one batch, so that they share batch norm statistics."""
        return self.projector(torch.cat([box_features, roi_features])).split(
            [len(box_features), len(roi_features)]
        )


@MODELS.register_module()
class ContrastiveAlignment(ProjectedAlignment):
    """Eq. 7. The paper has no temperature, and excludes the positive from the denominator."""

    def __init__(
        self, temperature: float = 1.0, include_positive: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.temperature = validate_number('temperature', temperature, 1e-4)
        self.include_positive = include_positive

    def compute_pair_losses(
        self, box_features: Tensor, roi_features: Tensor, box_indices: Tensor, objects: Regions
    ) -> Tensor:
        box_features, roi_features = self.project_features(box_features, roi_features)
        return alignment.contrastive_alignment_loss(
            box_features,
            roi_features,
            box_indices,
            self.temperature,
            self.include_positive,
            objects.images,
        )


@MODELS.register_module()
class SiameseAlignment(ProjectedAlignment):
    """Eq. 8: the negative cosine similarity between a RoI's prediction and its box's projection."""

    def setup(self, detector: DetectorInfo) -> None:
        super().setup(detector)
        self.predictor = build_prediction_head(self.channels, self.hidden_channels)

    def compute_pair_losses(
        self, box_features: Tensor, roi_features: Tensor, box_indices: Tensor, objects: Regions
    ) -> Tensor:
        # Detached here too, because gradients would reach the boxes through batch norm statistics.
        box_features, roi_features = self.project_features(box_features.detach(), roi_features)
        return alignment.siamese_alignment_loss(
            box_features, self.predictor(roi_features), box_indices
        )
