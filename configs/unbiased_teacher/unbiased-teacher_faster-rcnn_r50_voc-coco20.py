# Unbiased Teacher on VOC 07 + 12 and COCO20cls, with both evaluators.
_base_ = ['../_base_/recipes/unbiased_teacher_voc.py', '../_base_/datasets/voc0712-coco20.py']

val_evaluator = [dict(type='VocAP'), dict(type='CocoAP')]
