# DETR R50, for a recipe's `model.detector`. It needs `load_from = 'hf://facebook/detr-resnet-50'`
# to learn from few labels, and AdamW with gradient clipping; `mmssod init --weights` writes both.
_base_ = 'mmdet::detr/detr_r50_8xb2-150e_coco.py'

detector = _base_.pop('model')
_base_.clear()  # MMDetection's data and schedule
detector.merge(dict(
    backbone=dict(init_cfg=dict(checkpoint='hf://timm/resnet50.tv_in1k')),
    bbox_head=dict(num_classes=None)))

# Dropout suits 300 epochs of COCO. It slows a short run, in convergence and per step.
for __layer in (detector.encoder.layer_cfg, detector.decoder.layer_cfg):
    __layer.self_attn_cfg.dropout = __layer.ffn_cfg.ffn_drop = 0.0
detector.decoder.layer_cfg.cross_attn_cfg.dropout = 0.0
