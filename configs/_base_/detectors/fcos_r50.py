# FCOS R50-FPN with center sampling and GIoU loss, for a recipe's `model.detector`.
_base_ = 'mmdet::fcos/fcos_r50-caffe_fpn_gn-head-center-normbbox-centeronreg-giou_1x_coco.py'

detector = _base_.pop('model')
_base_.clear()  # MMDetection's data and schedule
detector.merge(dict(
    data_preprocessor=dict(
        mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], bgr_to_rgb=True),
    backbone=dict(style='pytorch', init_cfg=dict(checkpoint='hf://timm/resnet50.tv_in1k')),
    bbox_head=dict(num_classes=None)))
