# STAC on COCO with 10% of the labels. The first third of the run trains the teacher.
_base_ = [
    '../soft_teacher/soft-teacher_faster-rcnn_r50_coco-10p.py',
    '../_base_/methods/stac.py',
]
model = dict(_base_.pop('method'), burn_in=60000)
default_hooks = dict(ema=dict(keep=1))
