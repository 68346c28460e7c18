"""Patch features from a frozen vision transformer, which has seen none of the labels."""

import math
from functools import cached_property
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.functional import normalize, to_tensor

from mmssod.data.decoding import IntensityRange
from mmssod.data.image_set import ImageSet
from mmssod.data.images import read_image
from mmssod.errors import UserError
from mmssod.models.component import DetectorInfo
from mmssod.models.refiners.base import Features, Refiner
from mmssod.models.refiners.cache import DEFAULT_CACHE_DIRECTORY, FeatureCache

DEFAULT_ENCODER = 'vit_small_patch14_reg4_dinov2.lvd142m'
LOCAL_PREFIX = 'local-dir:'
PATCHES_PER_BOX_SIDE = 3
GRID_SIDE_STEP = 6  # so that a few more labels rarely invalidate the cached features
CACHE_DIRECTORY, MAX_CACHE_BYTES = DEFAULT_CACHE_DIRECTORY.with_name('patches'), 2 * 2**30


class PatchEncoder(Refiner):
    """Encodes images on a grid of patches. It is a `Refiner` only to use `FeatureCache`.

    Args:
        name: A timm vision transformer, or `local-dir:DIRECTORY` for a local copy of one.
            None is DINOv2-small.
        images: Labeled images, whose median box should span `PATCHES_PER_BOX_SIDE` patches.
        grid_side_range: The limits of the patches per side of a square image.
        device: Where the network runs.
        intensity_range: For decoding images of more than 8 bits.
    """

    def __init__(
        self,
        name: str | None,
        images: ImageSet,
        grid_side_range: tuple[int, int],
        device: str,
        intensity_range: IntensityRange,
    ) -> None:
        super().__init__()
        self.name, self.intensity_range = name or DEFAULT_ENCODER, intensity_range
        relative_box_sizes = (images.boxes[:, 2:] - images.boxes[:, :2]) / images.sizes[
            images.box_images
        ]
        grid_step_count = (
            PATCHES_PER_BOX_SIDE / np.median(relative_box_sizes.prod(1)) ** 0.5 / GRID_SIDE_STEP
        )
        self.grid_side = int(np.clip(GRID_SIDE_STEP * math.ceil(grid_step_count), *grid_side_range))
        self.setup(DetectorInfo(0, None))
        self.to(device)
        # A directory's name does not identify its weights, so their features are not stored.
        max_bytes = 0 if self.name.startswith(LOCAL_PREFIX) else MAX_CACHE_BYTES
        self._cache = FeatureCache(CACHE_DIRECTORY, max_bytes)

    @cached_property
    def network(self) -> Any:
        import timm  # slow to import

        try:
            with torch.random.fork_rng([]):
                network = timm.create_model(self.name, pretrained=True, dynamic_img_size=True)
        except Exception as error:  # timm and the hub client raise many types.
            raise UserError(
                f'Cannot load the encoder {self.name!r} ({type(error).__name__}: {error}). Check '
                'the network, or set --encoder to a timm vision transformer, or to '
                f'{LOCAL_PREFIX}DIRECTORY for a copy of its config.json and model.safetensors.'
            ) from error
        return network.eval().requires_grad_(False).to(self.enabled_classes.device)

    def get_cache_key(self) -> str:
        return f'{type(self).__name__}/{self.name}/{self.grid_side}'

    def encode(self, image: np.ndarray) -> Features:
        network, (height, width) = self.network, image.shape[:2]
        scale = self.grid_side / math.sqrt(height * width)
        rows, columns = (max(round(side * scale), 1) for side in (height, width))
        size = np.multiply((columns, rows), network.patch_embed.patch_size[::-1]).tolist()
        interpolation = cv2.INTER_AREA if size[0] < width else cv2.INTER_CUBIC
        pixels = to_tensor(cv2.resize(image[..., ::-1], size, interpolation=interpolation))
        pixels = normalize(pixels, network.pretrained_cfg['mean'], network.pretrained_cfg['std'])
        tokens = network.forward_features(pixels[None].to(self.enabled_classes.device))[0]
        return {'patches': F.normalize(tokens[network.num_prefix_tokens :]).view(rows, columns, -1)}

    def read_patches(self, path: str) -> Tensor:
        """Return the (rows, columns, channels) unit vectors of an image file, on the CPU."""
        image = read_image(path, self.intensity_range)
        return self._cache.get_features(self, image)['patches'].cpu()
