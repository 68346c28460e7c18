# MA-GCP on all of COCO's labels, with unlabeled2017.
_base_ = [
    '../soft_teacher/soft-teacher_faster-rcnn_r50_coco-additional.py',
    '../_base_/methods/ma_gcp.py',
]
model = _base_.pop('method')
