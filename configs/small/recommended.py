_base_ = [
    '../_base_/detectors/faster-rcnn_r18-small.py',
    '../_base_/methods/recommended.py',
    '../_base_/small.py',
]
model = dict(_base_.pop('method'), burn_in=800)
model['filters'].cls.presence.window = 400

train_cfg = dict(max_iters=1600, val_interval=400)
optim_wrapper = dict(optimizer=dict(lr=1e-3))
default_hooks = dict(ema=dict(early=0.5), checkpoint=dict(interval=400))
