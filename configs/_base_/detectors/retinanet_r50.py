# RetinaNet R50-FPN, for a recipe's `model.detector`.
_base_ = 'mmdet::_base_/models/retinanet_r50_fpn.py'

detector = _base_.pop('model')
detector.merge(dict(
    backbone=dict(init_cfg=dict(checkpoint='hf://timm/resnet50.tv_in1k')),
    bbox_head=dict(num_classes=None)))
