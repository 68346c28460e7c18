# The recommended recipe without the nesting filter, which removes part and duplicate boxes.
_base_ = '../../configs/small/recommended.py'

model = dict(filters=dict(cls=dict(nesting=None)))
