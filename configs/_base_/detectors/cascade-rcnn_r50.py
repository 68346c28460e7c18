# Cascade R-CNN R50-FPN, for a recipe's `model.detector`.
_base_ = 'mmdet::_base_/models/cascade-rcnn_r50_fpn.py'

detector = _base_.pop('model')
detector.backbone.init_cfg.checkpoint = 'hf://timm/resnet50.tv_in1k'
for __head in detector.roi_head.bbox_head:
    __head.num_classes = None
