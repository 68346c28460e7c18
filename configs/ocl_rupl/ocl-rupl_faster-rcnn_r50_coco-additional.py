# OCL and RUPL on all of COCO's labels, with unlabeled2017.
_base_ = [
    '../unbiased_teacher/unbiased-teacher_faster-rcnn_r50_coco-additional.py',
    '../_base_/methods/ocl_rupl.py',
]
model = _base_.pop('method')
