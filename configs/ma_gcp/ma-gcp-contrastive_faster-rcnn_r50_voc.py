# Table 4: contrastive alignment (Eq. 7) in place of the prototypes.
_base_ = 'ma-gcp_faster-rcnn_r50_voc.py'

model = dict(terms=dict(align=dict(type='ContrastiveAlignment')))
