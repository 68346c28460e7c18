# Settings common to all runs. Schedules, burn-in and all intervals count optimizer steps.
default_hooks = dict(
    ema=dict(type='EMATeacherHook', keep=0.999, warm_up=True),
    logger=dict(type='RunLoggerHook', interval=50),
    monitor=dict(type='PseudoLabelMonitor'),
    param_scheduler=dict(type='ParamSchedulerHook'),
    checkpoint=dict(type='SafeCheckpointHook', interval=5000, max_keep_ckpts=2))
visualizer = dict(type='Visualizer', vis_backends=[dict(type='LocalVisBackend')])
val_dataloader = dict(batch_size=4, num_workers=2)
val_cfg = dict(models='both')
test_cfg = dict(models=None)
env_cfg = dict(
    cudnn_benchmark=False,
    mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0),
    dist_cfg=dict(backend='nccl', port=None, timeout=1800))
randomness = dict(seed=0)
log_level = 'INFO'
load_from = None
resume = False
