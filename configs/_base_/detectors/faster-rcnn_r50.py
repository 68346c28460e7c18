# Faster R-CNN R50-FPN with frozen batch norm, learning from the labeled images.
_base_ = 'mmdet::_base_/models/faster-rcnn_r50_fpn.py'

model = dict(
    type='TeacherStudent',
    detector=_base_.pop('model'),
    terms=dict(labeled=dict(type='LabeledDetection')),
    burn_in=0,
    semi_test_cfg=dict(predict_on='teacher'))
model['detector'].merge(dict(
    backbone=dict(
        norm_cfg=dict(requires_grad=False),
        init_cfg=dict(checkpoint='hf://timm/resnet50.tv_in1k')),
    roi_head=dict(bbox_head=dict(num_classes=None))))
