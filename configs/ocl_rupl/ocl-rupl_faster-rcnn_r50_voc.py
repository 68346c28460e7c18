# OCL and RUPL on VOC 07 + 12.
_base_ = [
    '../unbiased_teacher/unbiased-teacher_faster-rcnn_r50_voc.py',
    '../_base_/methods/ocl_rupl.py',
]
model = dict(_base_.pop('method'), burn_in=12000)
model['terms']['pseudo'].update(weight=4.0)
default_hooks = dict(ema=dict(keep=0.9996))
train_cfg = dict(max_iters=60000)
