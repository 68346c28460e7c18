# SoftTeacher on COCO with 10% of the labels, for 8 GPUs.
_base_ = ['../_base_/recipes/soft_teacher.py', '../_base_/datasets/coco-partial.py']
