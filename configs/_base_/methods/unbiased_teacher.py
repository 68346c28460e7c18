# Unbiased Teacher (Liu et al., ICLR 2021). A config takes it with `model = _base_.pop('method')`.
method = dict(
    detector=dict(
        roi_head=dict(bbox_head=dict(
            loss_cls=dict(_delete_=True, type='SoftmaxFocalLoss', gamma=1.5))),
        train_cfg=dict(rpn=dict(sampler=dict(pos_fraction=0.25)))),
    filters=dict(cls=dict(score=dict(type='ScoreFilter', thr=0.7))),
    terms=dict(pseudo=dict(type='PseudoDetection', weight=4.0, cls='cls', reg=None, rpn_reg=None)))

__weak = [dict(type='Rescale', short_side=(0.8, 1.0)), dict(type='RandomMirror')]
__strong = [
    dict(type='ColourJitter', prob=0.8, strength=0.4, max_hue=0.1),
    dict(type='RandomGrey', prob=0.2),
    dict(type='RandomBlur', prob=0.5, sigma=(0.1, 2.0)),
    dict(type='NoisePatch', prob=0.7, area=(0.05, 0.2), ratio=(0.3, 3.3)),
    dict(type='NoisePatch', prob=0.5, area=(0.02, 0.2), ratio=(0.1, 6)),
    dict(type='NoisePatch', prob=0.3, area=(0.02, 0.2), ratio=(0.05, 8))]
views = dict(
    # A labeled image is seen twice in one batch: weak and strong.
    labeled_weak=dict(pipeline=__weak),
    labeled=dict(base='labeled_weak', keep_base=True, pipeline=__strong),
    weak=dict(pipeline=__weak),
    strong=dict(base='weak', pipeline=__strong))
