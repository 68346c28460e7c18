# What MA-GCP, OCL and RUPL together add to SoftTeacher. No paper reports this combination.
# A config takes it with `model = _base_.pop('method')`.
method = dict(
    detector=dict(roi_head=dict(bbox_head=dict(
        type='UncertaintyBBoxHead', bbox_coder=None, loss_bbox=None))),
    filters=dict(reg=dict(
        score=dict(thr=0.7), jitter=None, sigma=dict(type='SigmaFilter', thr=0.5))),
    terms=dict(
        pseudo=dict(rpn_reg='reg'),
        align=dict(type='PrototypeAlignment', weight=0.8),
        contrast=dict(type='ObjectContrast', weight=0.1)))
