# Unbiased Teacher on FCOS, whose scores are low because they include centerness.
_base_ = [
    '../unbiased_teacher/unbiased-teacher_faster-rcnn_r50_coco-10p.py',
    '../_base_/detectors/fcos_r50.py',
]
_base_.model.detector = _base_.pop('detector')

model = dict(
    burn_in=20000,
    filters=dict(cls=dict(score=dict(thr=0.3))),
    terms=dict(pseudo=dict(weight=2.0)))
optim_wrapper = dict(clip_grad=dict(max_norm=35))
