# Unbiased Teacher on all of COCO's labels, with unlabeled2017.
_base_ = ['../_base_/recipes/unbiased_teacher.py', '../_base_/datasets/coco-additional.py']

model = dict(burn_in=90000, terms=dict(pseudo=dict(weight=2.0)))
train_cfg = dict(max_iters=360000)
