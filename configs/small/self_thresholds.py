# SoftTeacher with LabelMatch's per-class thresholds. The reliable fifth trains the regressions.
_base_ = 'soft_teacher.py'

model = dict(
    filters=dict(
        cls=dict(score=None, quota=dict(type='SelfThresholdFilter', window=400)),
        reg=dict(
            score=None, jitter=None,
            quota=dict(type='SelfThresholdFilter', window=400, share=0.2))),
    terms=dict(pseudo=dict(rpn_reg='reg')))
