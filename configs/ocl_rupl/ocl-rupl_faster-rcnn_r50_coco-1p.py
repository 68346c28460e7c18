_base_ = 'ocl-rupl_faster-rcnn_r50_coco-10p.py'

data = dict(split=dict(percent=1))
model = dict(burn_in=5000)
