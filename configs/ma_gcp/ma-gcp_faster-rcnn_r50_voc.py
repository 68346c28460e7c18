# MA-GCP on VOC 07 + 12.
_base_ = [
    '../soft_teacher/soft-teacher_faster-rcnn_r50_voc.py',
    '../_base_/methods/ma_gcp.py',
]
model = _base_.pop('method')
