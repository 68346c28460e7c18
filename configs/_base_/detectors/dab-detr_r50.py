# DAB-DETR R50, whose attention needs no compiled op, for a recipe's `model.detector`.
_base_ = 'mmdet::dab_detr/dab-detr_r50_8xb2-50e_coco.py'

detector = _base_.pop('model')
_base_.clear()  # MMDetection's data and schedule
detector.merge(dict(
    backbone=dict(init_cfg=dict(checkpoint='hf://timm/resnet50.tv_in1k')),
    bbox_head=dict(num_classes=None)))
