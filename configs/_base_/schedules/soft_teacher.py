# SoftTeacher's batch, optimizer and schedule, for 8 GPUs.
_base_ = '../runtime.py'

train_dataloader = dict(
    batch_size=5, num_workers=4, sampler=dict(type='TwoSourceSampler', source_ratio=(1, 4)))
auto_scale_lr = dict(enable=False, base_batch_size=40)
train_cfg = dict(max_iters=180000, val_interval=5000)
optim_wrapper = dict(
    type='OptimWrapper', optimizer=dict(type='SGD', lr=0.01, momentum=0.9, weight_decay=1e-4))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.001, end=500),
    dict(type='MultiStepLR', milestones=[120000, 160000], gamma=0.1)]
