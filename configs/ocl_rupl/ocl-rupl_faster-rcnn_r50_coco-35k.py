# OCL and RUPL on COCO-35k.
_base_ = [
    '../unbiased_teacher/unbiased-teacher_faster-rcnn_r50_coco-35k.py',
    '../_base_/methods/ocl_rupl.py',
]
model = _base_.pop('method')
