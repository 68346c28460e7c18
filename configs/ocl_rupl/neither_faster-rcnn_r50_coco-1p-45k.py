# Table 3, row 4: Unbiased Teacher on the ablations' schedule. 12 + 12 images, for 4 GPUs.
_base_ = '../unbiased_teacher/unbiased-teacher_faster-rcnn_r50_coco-1p.py'

model = dict(burn_in=5000)
train_dataloader = dict(batch_size=6)
auto_scale_lr = dict(base_batch_size=24)
train_cfg = dict(max_iters=45000)
