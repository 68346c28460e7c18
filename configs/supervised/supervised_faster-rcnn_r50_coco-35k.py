# Unbiased Teacher's matched baseline on COCO-35k.
_base_ = '../unbiased_teacher/unbiased-teacher_faster-rcnn_r50_coco-35k.py'

model = dict(terms=dict(pseudo=None), filters=None)
