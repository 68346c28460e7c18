# MA-GCP on COCO with 10% of the labels.
_base_ = [
    '../soft_teacher/soft-teacher_faster-rcnn_r50_coco-10p.py',
    '../_base_/methods/ma_gcp.py',
]
model = _base_.pop('method')
