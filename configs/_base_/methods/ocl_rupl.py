# What OCL and RUPL (Choi et al., 2022) add to Unbiased Teacher: object contrast, box uncertainty.
# A config takes it with `model = _base_.pop('method')`.
method = dict(
    detector=dict(roi_head=dict(bbox_head=dict(
        type='UncertaintyBBoxHead', bbox_coder=None, loss_bbox=None))),
    filters=dict(reg=dict(
        score=dict(type='ScoreFilter', thr=0.7), sigma=dict(type='SigmaFilter', thr=0.5))),
    terms=dict(
        pseudo=dict(reg='reg', rpn_reg='reg'),
        contrast=dict(type='ObjectContrast', weight=0.1)))
