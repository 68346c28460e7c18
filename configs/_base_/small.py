# The data and schedule of configs/small: 25 labeled VOC images, for two CPU cores.
_base_ = ['datasets/voc07-small.py', 'runtime.py']

train_dataloader = dict(
    batch_size=8, num_workers=0, sampler=dict(type='TwoSourceSampler', source_ratio=(1, 1)))
val_dataloader = dict(batch_size=8, num_workers=0)
train_cfg = dict(max_iters=1200, val_interval=400)
optim_wrapper = dict(
    type='OptimWrapper',
    optimizer=dict(type='AdamW', lr=5e-4, weight_decay=0.05),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1))))
param_scheduler = [dict(type='LinearLR', start_factor=0.01, end=50)]
default_hooks = dict(ema=dict(keep=0.995), checkpoint=dict(interval=200))
