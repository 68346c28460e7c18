# Table 3, row 1: both modules.
_base_ = ['neither_faster-rcnn_r50_coco-1p-45k.py', '../_base_/methods/ocl_rupl.py']

model = _base_.pop('method')
