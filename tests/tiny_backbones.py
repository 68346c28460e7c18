"""Tiny timm backbones, in the configs of `tests.tiny`."""

import timm

from mmssod.apis.config_generation.backbones import get_backbone_overrides

DINOV2 = 'vit_small_patch14_reg4_dinov2'


def shrink_dinov2(monkeypatch):
    """Make timm build DINOv2-small with 4 narrow blocks, keeping its patches and registers."""
    create_model = timm.create_model

    def create_small_model(name, **options):
        if name.startswith(DINOV2):
            options.update(embed_dim=16, depth=4, num_heads=2, init_values=1.0)
        return create_model(name, **options)

    monkeypatch.setattr(timm, 'create_model', create_small_model)


def use_backbone(cfg, name, checkpoint=None):
    """Apply the overrides of `name` to `cfg`, with random weights or those of `checkpoint`."""
    cfg.merge_from_dict(get_backbone_overrides(name, cfg))
    init_cfg = checkpoint and dict(type='Pretrained', checkpoint=str(checkpoint))
    cfg.model.detector.backbone.init_cfg = init_cfg
    return cfg
