# MixPL (Chen et al., 2023): the pseudo-labeled images are seen only as mixups and mosaics.
_base_ = 'soft_teacher.py'

model = dict(
    filters=dict(cls=dict(score=dict(thr=0.7)), reg=None),
    terms=dict(pseudo=None, mix=dict(type='PseudoMixing', weight=2.0, mosaic_weight=0.5)))

# The term erases its own patches, after mixing.
_base_.views.strong.pipeline.pop()
