# Table 3, row 2: RUPL alone.
_base_ = 'ocl-rupl_faster-rcnn_r50_coco-1p-45k.py'

model = dict(terms=dict(contrast=None))
