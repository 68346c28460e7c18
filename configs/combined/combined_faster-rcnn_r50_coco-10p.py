# All modules combined: SoftTeacher with MA-GCP, OCL and RUPL. No paper reports this.
_base_ = [
    '../soft_teacher/soft-teacher_faster-rcnn_r50_coco-10p.py',
    '../_base_/methods/combined.py',
]
model = _base_.pop('method')
