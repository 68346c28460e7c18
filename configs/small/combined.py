_base_ = ['soft_teacher.py', '../_base_/methods/combined.py']

model = _base_.pop('method')
model.terms.contrast.hidden_channels = 512
