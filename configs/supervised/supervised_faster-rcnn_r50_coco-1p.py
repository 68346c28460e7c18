_base_ = 'supervised_faster-rcnn_r50_coco-10p.py'

data = dict(split=dict(percent=1))
