# The recommended config for 8 GPUs, with pseudo boxes corrected by DINOv2 and SAM 2.1.
_base_ = [
    '../recommended/recommended_faster-rcnn_r50_coco-10p.py',
    '../_base_/refiners/dinov2_sam.py',
]
model = dict(refiners=_base_.pop('refiners'))
model['refiners'].patches.input_size = 560
model['refiners'].sam.input_size = 1024
