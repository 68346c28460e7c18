# STAC on all of COCO's labels, with unlabeled2017. The first third of the run trains the teacher.
_base_ = [
    '../soft_teacher/soft-teacher_faster-rcnn_r50_coco-additional.py',
    '../_base_/methods/stac.py',
]
model = dict(_base_.pop('method'), burn_in=240000)
default_hooks = dict(ema=dict(keep=1))
