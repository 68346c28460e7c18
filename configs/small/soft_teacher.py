_base_ = [
    '../_base_/detectors/faster-rcnn_r18-small.py',
    '../_base_/methods/soft_teacher.py',
    '../_base_/small.py',
]
model = dict(_base_.pop('method'), burn_in=400)

# The scale here is a square, so the long side decides an image's size.
for __view in _base_.views.values():
    __view.pipeline[0].update(short_side=(0.6, 1.1), long_side=(0.6, 1.1))
