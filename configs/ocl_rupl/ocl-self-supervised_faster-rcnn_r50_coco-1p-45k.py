# Table 4: no score exceeds 1, so an object's only positive is itself in the other view.
_base_ = 'ocl_faster-rcnn_r50_coco-1p-45k.py'

model = dict(terms=dict(contrast=dict(pair_score=1.0)))
