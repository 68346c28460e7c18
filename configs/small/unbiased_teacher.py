_base_ = [
    '../_base_/detectors/faster-rcnn_r18-small.py',
    '../_base_/methods/unbiased_teacher.py',
    '../_base_/small.py',
]
model = dict(_base_.pop('method'), burn_in=400)
default_hooks = dict(ema=dict(warm_up=False))

# The scale here is a square, so the long side decides an image's size.
for __view in (_base_.views.labeled_weak, _base_.views.weak):
    __view.pipeline[0].update(long_side=(0.8, 1.0))
