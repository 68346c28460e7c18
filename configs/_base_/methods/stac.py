# What turns SoftTeacher into STAC (Sohn et al., 2020), with a teacher that `ema.keep=1` freezes:
# one set of boxes above 0.9 trains every loss. A config takes it with `_base_.pop('method')`.
method = dict(
    filters=dict(reg=None),
    terms=dict(pseudo=dict(weight=2.0, reg='cls', soft_background=False)),
    semi_test_cfg=dict(predict_on='student'))
