# Table 4: Siamese alignment (Eq. 8) in place of the prototypes.
_base_ = 'ma-gcp_faster-rcnn_r50_voc.py'

model = dict(terms=dict(align=dict(type='SiameseAlignment')))
