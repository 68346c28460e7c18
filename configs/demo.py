# `mmssod demo`: a miniature Faster R-CNN, trained from scratch on generated shapes.
_base_ = 'small/soft_teacher.py'

model = dict(
    burn_in=600,
    detector=dict(
        backbone=dict(
            base_channels=16, num_stages=3, strides=(1, 2, 2), dilations=(1, 1, 1),
            out_indices=(1, 2), frozen_stages=-1, norm_eval=False,
            norm_cfg=dict(requires_grad=True), init_cfg=None),
        neck=dict(in_channels=[32, 64], out_channels=32, start_level=0, num_outs=2),
        rpn_head=dict(
            in_channels=32, feat_channels=32,
            anchor_generator=dict(scales=[3], ratios=[1.0], strides=[8, 16])),
        roi_head=dict(
            bbox_roi_extractor=dict(
                out_channels=32, featmap_strides=[8], roi_layer=dict(output_size=5)),
            bbox_head=dict(in_channels=32, fc_out_channels=128, roi_feat_size=5)),
        train_cfg=dict(
            rpn_proposal=dict(nms_pre=60, max_per_img=48), rcnn=dict(sampler=dict(num=48))),
        test_cfg=dict(rpn=dict(nms_pre=60, max_per_img=40))),
    terms=dict(pseudo=dict(weight=1.0)))

data = dict(
    _delete_=True,
    root='data/shapes',
    classes=None,
    scale=(128, 128),
    labeled=dict(path='labeled.json', images='labeled'),
    unlabeled=dict(photos=dict(path='unlabeled')),
    val=dict(path='val.json', images='val'))
val_evaluator = dict(_delete_=True, type='CocoAP')

train_cfg = dict(max_iters=800, val_interval=200)
optim_wrapper = dict(optimizer=dict(lr=2e-3), paramwise_cfg=None)
default_hooks = dict(ema=dict(keep=0.99), logger=dict(interval=100), checkpoint=dict(interval=200))
