# SoftTeacher on VOC 07 + 12, with the schedule of the MA-GCP paper's Section 4.2.
_base_ = ['../_base_/recipes/soft_teacher.py', '../_base_/datasets/voc0712.py']

train_cfg = dict(max_iters=60000)
_base_.param_scheduler[1].update(milestones=[40000, 50000])
