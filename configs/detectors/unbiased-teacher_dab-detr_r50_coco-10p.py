# Unbiased Teacher on DAB-DETR, which learns slowly and needs its own optimizer.
_base_ = [
    '../unbiased_teacher/unbiased-teacher_faster-rcnn_r50_coco-10p.py',
    '../_base_/detectors/dab-detr_r50.py',
]
_base_.model.detector = _base_.pop('detector')

model = dict(
    burn_in=40000,
    filters=dict(cls=dict(score=dict(thr=0.4))),
    terms=dict(pseudo=dict(weight=2.0)))
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type='AdamW', lr=1e-4, weight_decay=1e-4),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1))),
    clip_grad=dict(max_norm=0.1))
