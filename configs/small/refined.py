# The recommended recipe, with pseudo boxes corrected by DINOv2 and SAM 2.1.
_base_ = ['recommended.py', '../_base_/refiners/dinov2_sam.py']

model = dict(refiners=_base_.pop('refiners'))
