# Unbiased Teacher on COCO with 10% of the labels, for 8 GPUs.
_base_ = ['../_base_/recipes/unbiased_teacher.py', '../_base_/datasets/coco-partial.py']
