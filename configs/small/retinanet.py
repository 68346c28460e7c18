# Unbiased Teacher on a light RetinaNet, with box regression on the pseudo boxes too.
_base_ = ['unbiased_teacher.py', '../_base_/detectors/retinanet_r50.py']

__faster_rcnn, _base_.model.detector = _base_.model.detector, _base_.pop('detector')
model = dict(
    burn_in=400,
    detector=dict(
        backbone=__faster_rcnn.backbone,
        neck=dict(
            in_channels=[64, 128, 256, 512], out_channels=64, start_level=2, num_outs=3,
            add_extra_convs='on_output'),
        bbox_head=dict(
            in_channels=64, feat_channels=64, stacked_convs=2,
            norm_cfg=dict(type='GN', num_groups=8),  # Converges much faster with a norm.
            anchor_generator=dict(octave_base_scale=3, scales_per_octave=2, strides=[16, 32, 64]))),
    # With this short burn-in, a threshold of 0.4 keeps too few boxes, and soon none.
    filters=dict(cls=dict(score=dict(thr=0.3))),
    terms=dict(pseudo=dict(weight=1.0, reg='cls')))
views = dict(labeled=dict(keep_base=False))  # A labeled image is seen once a step.
train_cfg = dict(max_iters=700, val_interval=400)
