_base_ = ['unbiased_teacher.py', '../_base_/methods/ocl_rupl.py']

model = _base_.pop('method')
model.terms.contrast.hidden_channels = 512
