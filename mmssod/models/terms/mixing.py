"""MixPL: mixup and mosaic of pseudo-labeled images with those of the most recent steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmssod.models.adapters import Targets
from mmssod.models.detectors.step import Step
from mmssod.models.terms.base import Output, Term, require_filter_set, require_unlabeled_view
from mmssod.models.terms.image_mixing import (
    AnnotatedImage,
    apply_mixup,
    apply_mosaic,
    collate_images,
    erase_patches,
    split_view,
)
from mmssod.utils.validation import validate_bounds, validate_integer, validate_number


class ImageCache(nn.Module):
    """This rank's most recent `size` images, in float16.

    Their shapes vary, so they are stored as extra state instead of buffers. The `version` buffer
    selects the current contents, so restoring it after a skipped step restores the images too.
    """

    version: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.register_buffer('version', torch.zeros((), dtype=torch.long))
        self._images_by_version: dict[int, list[AnnotatedImage]] = {0: []}
        self._iteration: int | None = None

    def get_images(self) -> list[AnnotatedImage]:
        """Return the cached images, oldest first, on the module's device."""
        images = self._images_by_version.get(int(self.version), [])
        return [
            AnnotatedImage(*(tensor.to(self.version.device) for tensor in image))
            for image in images
        ]

    def add_images(self, images: Sequence[AnnotatedImage], iteration: int) -> None:
        """Append `images` as a new version. Versions of earlier iterations are released."""
        version, cached_images = int(self.version), self.get_images()
        if iteration != self._iteration:  # The previous step can no longer be rolled back.
            self._images_by_version, self._iteration = {version: cached_images}, iteration
        new_images = [image._replace(pixels=image.pixels.half()) for image in images]
        self._images_by_version[version + 1] = (cached_images + new_images)[-self.size :]
        self.version += 1

    def get_extra_state(self) -> list[list[Tensor]]:
        return [list(image) for image in self.get_images()]

    def set_extra_state(self, state: list[list[Tensor]]) -> None:
        self._images_by_version = {
            int(self.version): [AnnotatedImage(*tensors) for tensors in state]
        }


@MODELS.register_module()
class PseudoMixing(Term):
    """The detector's losses on mixup and mosaic images. It can replace `PseudoDetection`.

    Args:
        weight: the weight of the mixup losses.
        mosaic_weight: the weight of the mosaic losses, relative to `weight`; 0 disables mosaic.
        mixup: False disables mixup, for example to add only mosaic to a `PseudoDetection`.
        boxes: the filter set that provides the pseudo boxes.
        regress: whether the pseudo boxes also train box regression.
        view: the view to mix.
        cache_size: the number of most recent images to mix with.
        mosaic_scale: the range of the resize factor of a mosaic's images.
        patches: the range of the number of patches erased from each mixed image.
        max_patch_side: the maximum side of a patch, as a fraction of the image's side.
        max_covered: a box is dropped if at least this fraction of its area is erased.
    """

    def __init__(
        self,
        weight: float = 2.0,
        mosaic_weight: float = 0.5,
        mixup: bool = True,
        boxes: str = 'cls',
        regress: bool = True,
        view: str = 'strong',
        cache_size: int = 8,
        mosaic_scale: Sequence[float] = (0.3, 0.6),
        patches: Sequence[int] = (1, 20),
        max_patch_side: float = 0.1,
        max_covered: float = 0.7,
    ) -> None:
        super().__init__(weight)
        min_mosaic_weight = 0 if mixup else 1e-4  # At least one of the two must be enabled.
        self.mosaic_weight = validate_number(
            "PseudoMixing's mosaic_weight", mosaic_weight, min_mosaic_weight
        )
        self.mixup, self.regress = mixup, regress
        self.sets = (require_filter_set("PseudoMixing's boxes", boxes),)
        self.view = require_unlabeled_view("PseudoMixing's view", view)
        self.views = ('weak', view)
        self.cache = ImageCache(validate_integer("PseudoMixing's cache_size", cache_size))
        self.mosaic_scale = validate_bounds("PseudoMixing's mosaic_scale", mosaic_scale, 0.05, 1)
        self.patches = validate_bounds("PseudoMixing's patches", patches, 0)
        self.max_patch_side = validate_number("PseudoMixing's max_patch_side", max_patch_side, 0, 1)
        self.max_covered = validate_number("PseudoMixing's max_covered", max_covered, 0.01, 1)

    def _mix_images(self, batch: list[AnnotatedImage]) -> dict[str, list[AnnotatedImage]]:
        cached, mixed = self.cache.get_images(), {}

        def sample_images(count: int, pool: list[AnnotatedImage]) -> list[AnnotatedImage]:
            order = np.random.permutation(len(pool))
            return [pool[order[index % len(pool)]] for index in range(count)]

        if self.mixup:
            # The cache is empty in the first step, so the batch is mixed with itself.
            paired_images = sample_images(len(batch), cached) if cached else batch[1:] + batch[:1]
            mixed['mixup'] = [apply_mixup(*pair) for pair in zip(batch, paired_images)]
        if self.mosaic_weight:
            factor = np.random.uniform(*self.mosaic_scale)
            mixed['mosaic'] = [apply_mosaic(sample_images(4, cached or batch), factor)]
        return mixed

    def _erase_random_patches(self, image: AnnotatedImage) -> AnnotatedImage:
        num_patches, image_size = (
            np.random.randint(self.patches[0], self.patches[1] + 1),
            image.shape[::-1],
        )
        patch_sizes = (
            np.random.uniform(0, self.max_patch_side, (num_patches, 2)) * image_size
        ).astype(int)
        corners = np.random.randint(image_size - patch_sizes + 1)
        return erase_patches(
            image, np.hstack([corners, corners + patch_sizes]).tolist(), self.max_covered
        )

    def prepare(self, step: Step) -> dict[str, Any]:
        current_images = split_view(step.views[self.view], step.pseudo(self.view, self.sets[0]))
        divisor = step.teacher('weak').detector.data_preprocessor.pad_size_divisor
        batches = {
            name: collate_images([self._erase_random_patches(image) for image in images], divisor)
            for name, images in self._mix_images(current_images).items()
        }
        self.cache.add_images(current_images, step.iteration)
        return {'batches': batches}

    def forward(self, step: Step, batches: dict[str, tuple]) -> Output:
        losses, stats = {}, {}
        for name, (view, boxes) in batches.items():
            reg = boxes if self.regress else None
            batch_losses = step.student(view).losses(Targets(boxes, reg, reg, is_labeled=False))
            weight = self.mosaic_weight if name == 'mosaic' else 1
            losses.update({f'{name}_{key}': weight * loss for key, loss in batch_losses.items()})
            stats[f'{name}_boxes'] = boxes.valid.sum() / len(view)
        return Output(losses, stats)
