# SoftTeacher's matched baseline: the same labels, views, steps and EMA, without pseudo-labels.
_base_ = '../soft_teacher/soft-teacher_faster-rcnn_r50_coco-10p.py'

model = dict(terms=dict(pseudo=None), filters=None)
