# SoftTeacher's matched baseline on all of COCO's labels. It does not read unlabeled2017.
_base_ = '../soft_teacher/soft-teacher_faster-rcnn_r50_coco-additional.py'

model = dict(terms=dict(pseudo=None), filters=None)
