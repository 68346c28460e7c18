# Table 3, row 3: OCL alone.
_base_ = 'neither_faster-rcnn_r50_coco-1p-45k.py'

model = dict(terms=dict(contrast=dict(type='ObjectContrast', weight=0.1)))
