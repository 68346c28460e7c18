# The recommended recipe with a burn-in of one sixth of the training steps.
_base_ = '../../configs/small/recommended.py'

model = dict(burn_in=266)
