# SoftTeacher (Xu et al., ICCV 2021). A config takes it with `model = _base_.pop('method')`.
method = dict(
    filters=dict(
        cls=dict(score=dict(type='ScoreFilter', thr=0.9)),
        reg=dict(
            score=dict(type='ScoreFilter', thr=0.5),
            jitter=dict(type='JitterFilter', thr=0.02, copies=10, noise=0.06))),
    terms=dict(pseudo=dict(
        type='PseudoDetection', weight=4.0, cls='cls', reg='reg', rpn_reg='cls',
        soft_background=True)))

__weak = [dict(type='Rescale', short_side=(0.5, 1.5)), dict(type='RandomMirror')]
views = dict(
    labeled=dict(pipeline=[*__weak, dict(type='RandomColourOp')]),
    weak=dict(pipeline=__weak),
    strong=dict(pipeline=[
        *__weak,
        dict(type='RandomColourOp'),
        dict(type='RandomGeometricOp', max_shift=0.1, max_degrees=30),
        dict(type='GreyPatches', count=(1, 4), max_side=0.2)]))
