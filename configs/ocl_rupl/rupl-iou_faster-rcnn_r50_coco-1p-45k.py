# Table 5: the predicted IoU, not sigma, selects the boxes that train regression.
_base_ = 'rupl-jitter_faster-rcnn_r50_coco-1p-45k.py'

model = dict(
    detector=dict(roi_head=dict(bbox_head=dict(type='IoUBBoxHead'))),
    filters=dict(reg=dict(jitter=None, iou=dict(type='IoUFilter', thr=0.8))))
