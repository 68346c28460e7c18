# Unbiased Teacher on Cascade R-CNN, with its focal loss in every stage and its threshold of 0.7.
_base_ = [
    '../unbiased_teacher/unbiased-teacher_faster-rcnn_r50_coco-10p.py',
    '../_base_/detectors/cascade-rcnn_r50.py',
]
_base_.model.detector = _base_.pop('detector')

for __head in _base_.model.detector.roi_head.bbox_head:
    __head.loss_cls = dict(type='SoftmaxFocalLoss', gamma=1.5)
model = dict(detector=dict(train_cfg=dict(rpn=dict(sampler=dict(pos_fraction=0.25)))))
