# SoftTeacher's matched baseline on VOC 2007's labels, with both evaluators.
_base_ = '../soft_teacher/soft-teacher_faster-rcnn_r50_voc.py'

model = dict(terms=dict(pseudo=None), filters=None)
val_evaluator = [dict(type='VocAP'), dict(type='CocoAP')]
