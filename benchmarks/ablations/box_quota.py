# The recommended recipe with LabelMatch's per-class box quota.
_base_ = '../../configs/small/recommended.py'

model = dict(
    filters=dict(cls=dict(presence=dict(_delete_=True, type='SelfThresholdFilter', window=400)))
)
