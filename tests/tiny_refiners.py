"""Randomly initialized miniatures of the refiners' networks, and a refiner that needs none."""

import numpy as np
import torch
from mmdet.registry import MODELS
from mmengine.structures import InstanceData

from mmssod.models import Refiner
from mmssod.models.component import DetectorInfo


def save_tiny_networks(directory):
    """Write both networks under `directory`, and return a `model.refiners` config for them."""
    import transformers

    torch.manual_seed(0)
    dino = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    transformers.Dinov2Model(dino).save_pretrained(directory / 'dino')
    backbone = dict(
        hidden_size=8, embed_dim_per_stage=[8, 16, 32, 64], blocks_per_stage=[1, 1, 1, 1]
    )
    sam = transformers.Sam2Config(
        vision_config=dict(
            backbone_config=transformers.Sam2HieraDetConfig(**backbone),
            backbone_channel_list=[64, 32, 16, 8],
            fpn_hidden_size=32,
        ),
        prompt_encoder_config=dict(hidden_size=32),
        mask_decoder_config=dict(hidden_size=32, mlp_dim=32, num_attention_heads=2),
    )
    transformers.Sam2Model(sam).save_pretrained(directory / 'sam')
    return dict(
        patches=dict(type='PatchClassifierRefiner', checkpoint=str(directory / 'dino')),
        sam=dict(type='SamRefiner', checkpoint=str(directory / 'sam'), input_size=128),
    )


def build_refiner(cfg, class_count=2):
    refiner = MODELS.build(cfg)
    refiner.setup(DetectorInfo(class_count, None))
    return refiner


def make_instances(boxes, labels, scores=None):
    return InstanceData(
        bboxes=torch.tensor(boxes, dtype=torch.float32).view(-1, 4),
        labels=torch.tensor(labels, dtype=torch.long),
        scores=torch.tensor(scores or [0.9] * len(labels)),
    )


@MODELS.register_module()
class ConnectedComponentRefiner(Refiner):
    """Returns the bright regions of a generated shapes image, classified by their fill ratio."""

    encode_count = 0

    def get_cache_key(self):
        return 'components'

    def encode(self, image):
        import cv2

        type(self).encode_count += 1
        mask = cv2.morphologyEx(np.uint8(image.min(2) > 100), cv2.MORPH_OPEN, np.ones((3, 3)))
        statistics = torch.from_numpy(cv2.connectedComponentsWithStats(mask)[2][1:]).float()
        corners, sizes, areas = statistics.split(2, dim=1)
        boxes = torch.cat([corners, corners + sizes], dim=1) / torch.tensor(image.shape[1::-1] * 2)
        return {'boxes': boxes, 'fill_ratios': areas / sizes.prod(1, keepdim=True)}

    def forward(self, features, detections):
        disc_square_triangle = torch.tensor([0.785, 1, 0.5])
        labels = (features['fill_ratios'] - disc_square_triangle).abs().argmin(1)
        scores = torch.full((len(labels),), 0.95)
        return InstanceData(bboxes=features['boxes'], labels=labels, scores=scores)
