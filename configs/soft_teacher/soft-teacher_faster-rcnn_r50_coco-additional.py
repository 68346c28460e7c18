# SoftTeacher on all of COCO's labels, with unlabeled2017.
_base_ = ['../_base_/recipes/soft_teacher.py', '../_base_/datasets/coco-additional.py']

model = dict(terms=dict(pseudo=dict(weight=2.0)))
train_dataloader = dict(batch_size=8, sampler=dict(source_ratio=(1, 1)))
auto_scale_lr = dict(base_batch_size=64)
train_cfg = dict(max_iters=720000)
_base_.param_scheduler[1].update(milestones=[480000, 640000])
