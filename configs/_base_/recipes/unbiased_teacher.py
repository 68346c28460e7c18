# Unbiased Teacher's detector, method and schedule, for 8 GPUs. A config adds the data.
_base_ = [
    '../detectors/faster-rcnn_r50.py',
    '../methods/unbiased_teacher.py',
    '../runtime.py',
]
model = dict(_base_.pop('method'), burn_in=2000)
default_hooks = dict(ema=dict(keep=0.9996, warm_up=False))

train_dataloader = dict(
    batch_size=8, num_workers=4, sampler=dict(type='TwoSourceSampler', source_ratio=(1, 1)))
auto_scale_lr = dict(enable=False, base_batch_size=64)
train_cfg = dict(max_iters=180000, val_interval=5000)
optim_wrapper = dict(
    type='OptimWrapper', optimizer=dict(type='SGD', lr=0.01, momentum=0.9, weight_decay=1e-4))
param_scheduler = [dict(type='LinearLR', start_factor=0.001, end=1000)]
