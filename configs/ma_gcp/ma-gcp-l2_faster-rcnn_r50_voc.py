# Table 5: the negative L2 distance (Eq. 10) in place of the cosine.
_base_ = 'ma-gcp_faster-rcnn_r50_voc.py'

model = dict(terms=dict(align=dict(similarity='l2')))
