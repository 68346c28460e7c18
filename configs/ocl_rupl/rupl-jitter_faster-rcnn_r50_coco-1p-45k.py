# Table 5: box jitter, not sigma, selects the boxes that train regression.
_base_ = 'neither_faster-rcnn_r50_coco-1p-45k.py'

model = dict(
    filters=dict(reg=dict(
        score=dict(type='ScoreFilter', thr=0.7), jitter=dict(type='JitterFilter', thr=0.01))),
    terms=dict(pseudo=dict(reg='reg', rpn_reg='reg')))
