# OCL and RUPL on COCO with 10% of the labels.
_base_ = [
    '../unbiased_teacher/unbiased-teacher_faster-rcnn_r50_coco-10p.py',
    '../_base_/methods/ocl_rupl.py',
]
model = dict(_base_.pop('method'), burn_in=40000)
