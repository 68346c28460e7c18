_base_ = 'soft_teacher.py'

model = dict(terms=dict(pseudo=None), filters=None)
