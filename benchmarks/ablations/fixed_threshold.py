# The recommended recipe with SoftTeacher's fixed score threshold.
_base_ = '../../configs/small/recommended.py'

model = dict(filters=dict(cls=dict(presence=dict(_delete_=True, type='ScoreFilter', thr=0.9))))
