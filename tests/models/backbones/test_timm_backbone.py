import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from mmdet.registry import MODELS

import mmssod
from mmssod.apis.config_generation import sizing
from mmssod.apis.config_generation.backbones import get_backbone_overrides
from mmssod.engine.checkpoint.io import write_checkpoint
from mmssod.engine.optimizers.builder import build_optimizer
from mmssod.errors import UserError
from mmssod.models.backbones import TimmBackbone
from tests.tiny import load_packaged_config, make_tiny_batch, make_tiny_config, make_tiny_model
from tests.tiny_backbones import DINOV2, shrink_dinov2, use_backbone


@pytest.fixture(autouse=True)
def small_dinov2(monkeypatch):
    shrink_dinov2(monkeypatch)


def save_random_weights(name, path):
    model = timm.create_model(name).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05
    safetensors.torch.save_file(model.state_dict(), path)
    return model


def test_dinov2_features_match_timm_on_resized_input(tmp_path):
    reference = save_random_weights(DINOV2, path := tmp_path / 'model.safetensors')
    backbone = TimmBackbone(DINOV2, (1, 3), init_cfg=dict(type='Pretrained', checkpoint=str(path)))
    backbone.init_weights()
    images = torch.randn(1, 3, 592, 592)  # 37 patches of 16 pixels, the pretrained grid
    tokens = reference.forward_features(F.interpolate(images, 518, mode='bilinear'))[:, 5:]
    features = backbone.eval()(images)[-1].flatten(2).mT
    torch.testing.assert_close(features, F.layer_norm(tokens, (16,)), atol=1e-4, rtol=0)


def test_convnext_features_match_timm(tmp_path):
    reference = save_random_weights('test_convnext', path := tmp_path / 'model.safetensors')
    init_cfg = dict(type='Pretrained', checkpoint=str(tmp_path))
    backbone, images = TimmBackbone('test_convnext', init_cfg=init_cfg), torch.randn(2, 3, 64, 96)
    backbone.init_weights()
    expected = reference.forward_features(images).movedim(1, 3)
    expected = F.layer_norm(expected, expected.shape[3:]).movedim(3, 1)
    torch.testing.assert_close(backbone.eval()(images)[-1], expected)
    save_random_weights('test_resnet', path)
    with pytest.raises(UserError, match='does not fit test_convnext'):
        backbone.init_weights()


@pytest.mark.parametrize(
    'name', ['dinov2-small', 'timm/test_convnext.r160_in1k', 'test_resnet', 'test_efficientnet']
)
def test_overrides_keep_recipe_strides_and_support_sizing(name):
    cfg = use_backbone(load_packaged_config('small/supervised.py').__deepcopy__({}), name)
    small_boxes = torch.full((5, 2), 8.0).numpy()
    for overrides in ({}, sizing.get_anchor_overrides(cfg.model.detector, small_boxes)):
        cfg.merge_from_dict(dict(model=dict(detector=overrides)))
        backbone, neck = (MODELS.build(cfg.model.detector[key]) for key in ('backbone', 'neck'))
        strides = cfg.model.detector.rpn_head.anchor_generator.strides
        assert strides[0] == (4 if overrides else 8)
        shapes = [level.shape for level in neck(backbone(torch.randn(1, 3, 64, 128)))]
        assert shapes == [(1, 64, 64 // stride, 128 // stride) for stride in strides]


def test_overrides_use_pretrained_normalization_and_replace_sgd():
    recipe = load_packaged_config('supervised/supervised_faster-rcnn_r50_coco-10p.py')
    overrides = get_backbone_overrides('hf://timm/test_vit', recipe)
    detector = overrides['model']['detector']
    assert detector['data_preprocessor']['mean'] == [127.5] * 3
    assert detector['backbone']['init_cfg']['checkpoint'] == 'hf://timm/test_vit.r160_in1k'
    assert overrides['optim_wrapper']['optimizer']['type'] == 'AdamW'


@pytest.mark.parametrize(
    ('name', 'message'),
    [
        ('convnext_tinny', "Did you mean 'convnext_tiny'"),
        ('test_vit.r160_in2k', "Did you mean 'test_vit.r160_in1k'"),
        ('hf-hub:timm/test_vit.r160_in1k', 'timm has no model'),
        ('local-dir:test_vit', 'timm has no model'),
    ],
)
def test_backbone_rejects_unknown_name(name, message):
    with pytest.raises(UserError, match=message):
        TimmBackbone(name)


def test_layer_decay_scales_learning_rate_per_block(shapes):
    cfg = use_backbone(make_tiny_config('supervised', shapes), 'dinov2-small')
    cfg.optim_wrapper.paramwise_cfg.layer_decay = 0.5
    model = make_tiny_model(cfg)
    groups = build_optimizer(model, cfg.optim_wrapper).optimizer.param_groups
    rates = {parameter: group['lr'] for group in groups for parameter in group['params']}
    vit = model.student.backbone.model.model
    assert [rates[block.attn.qkv.weight] for block in vit.blocks] == pytest.approx(
        [5e-5 / 8, 5e-5 / 4, 5e-5 / 2, 5e-5]
    )
    assert rates[vit.norm.weight] == pytest.approx(5e-5) and vit.pos_embed not in rates
    assert rates[model.student.neck.fusion[0].weight] == cfg.optim_wrapper.optimizer.lr
    with pytest.raises(UserError, match='layer_decay needs a TimmBackbone'):
        build_optimizer(make_tiny_model(make_tiny_config('supervised', shapes)), cfg.optim_wrapper)


@pytest.mark.parametrize('name', ['dinov2-small', 'test_convnext'])
def test_detector_trains_and_loads_without_pretrained_source(name, shapes, tmp_path):
    cfg = use_backbone(make_tiny_config('soft_teacher', shapes), name)
    model = make_tiny_model(cfg)
    sum(model.loss(make_tiny_batch(cfg, model)).losses.values()).backward()
    for module in (model.student.backbone, model.student.neck):
        trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
        assert trainable and all(parameter.grad.isfinite().all() for parameter in trainable)

    cfg.model.detector.backbone.init_cfg = dict(type='Pretrained', checkpoint='absent.pth')
    meta = dict(config=cfg.to_dict(), dataset_meta=dict(classes=('a', 'b', 'c')))
    write_checkpoint(tmp_path / 'iter_1.pth', dict(meta=meta, state_dict=model.state_dict()))
    assert len(mmssod.load(tmp_path)(shapes / 'val/0000.jpg', 0)) > 0
