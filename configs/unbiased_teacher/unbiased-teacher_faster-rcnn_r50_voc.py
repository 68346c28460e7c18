# Unbiased Teacher on VOC 07 + 12, with both of the evaluators that the OCL paper uses.
_base_ = ['../_base_/recipes/unbiased_teacher_voc.py', '../_base_/datasets/voc0712.py']

val_evaluator = [dict(type='VocAP'), dict(type='CocoAP')]
