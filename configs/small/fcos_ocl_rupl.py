# OCL and RUPL on a light FCOS: one-way contrast, and labeled images seen once a step.
_base_ = ['ocl_rupl.py', '../_base_/detectors/fcos_r50.py']

__faster_rcnn, _base_.model.detector = _base_.model.detector, _base_.pop('detector')
model = dict(
    burn_in=400,
    detector=dict(
        backbone=__faster_rcnn.backbone,
        neck=dict(in_channels=[64, 128, 256, 512], out_channels=64, start_level=2, num_outs=3),
        bbox_head=dict(
            type='UncertaintyFCOSHead', in_channels=64, feat_channels=64, stacked_convs=2,
            norm_cfg=dict(type='GN', num_groups=8), strides=[16, 32, 64],
            regress_ranges=[(-1, 64), (64, 128), (128, 1e8)])),
    # The teacher has low scores. At the end of burn-in this threshold keeps about as many
    # boxes as a labeled image has, and this sigma half of them.
    filters=dict(
        cls=dict(score=dict(thr=0.175)), reg=dict(score=dict(thr=0.175), sigma=dict(thr=1.4))),
    terms=dict(pseudo=dict(weight=1.0), contrast=dict(symmetric=False)))
views = dict(labeled=dict(keep_base=False))
train_cfg = dict(max_iters=700, val_interval=400)
