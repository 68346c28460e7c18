# The recommended method, with SoftTeacher's detector, batch and schedule, for 8 GPUs.
_base_ = [
    '../_base_/detectors/faster-rcnn_r50.py',
    '../_base_/methods/recommended.py',
    '../_base_/schedules/soft_teacher.py',
    '../_base_/datasets/coco-partial.py',
]
model = dict(_base_.pop('method'), burn_in=20000)
model['filters'].cls.presence.window = 5000  # so that COCO's rarest classes get a quota
default_hooks = dict(ema=dict(early=0.5))
