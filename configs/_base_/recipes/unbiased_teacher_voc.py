# What Unbiased Teacher changes on VOC. A config adds the data.
_base_ = 'unbiased_teacher.py'

model = dict(burn_in=30000, terms=dict(pseudo=dict(weight=2.0)))
default_hooks = dict(ema=dict(keep=0.999))

# Short sides from 480 to 800.
for __view in (_base_.views.labeled_weak, _base_.views.weak):
    __view.pipeline[0].update(short_side=(0.6, 1.0))
