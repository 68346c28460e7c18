# Appendix B: OCL contrasts the strong view with the weak one, not with a second strong one.
_base_ = 'ocl-rupl_faster-rcnn_r50_coco-1p-45k.py'

model = dict(terms=dict(contrast=dict(pair=('strong', 'weak'))))
