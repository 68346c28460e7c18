# Unbiased Teacher on COCO-35k, with the settings of the OCL paper's Table 9.
_base_ = ['../_base_/recipes/unbiased_teacher.py', '../_base_/datasets/coco-35k.py']

model = dict(burn_in=12000, terms=dict(pseudo=dict(weight=2.0)))
train_dataloader = dict(batch_size=4)
auto_scale_lr = dict(base_batch_size=32)
