_base_ = ['soft_teacher.py', '../_base_/methods/ma_gcp.py']

model = _base_.pop('method')
