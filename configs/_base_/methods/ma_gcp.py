# What MA-GCP (Li et al., CVPR 2022) adds to SoftTeacher: alignment through class prototypes.
# A config takes it with `model = _base_.pop('method')`.
method = dict(
    terms=dict(align=dict(type='PrototypeAlignment', weight=0.8)),
    semi_test_cfg=dict(predict_on='student'))
