# OCL and RUPL on FCOS (the paper's Appendix E), whose scores include centerness.
_base_ = [
    '../ocl_rupl/ocl-rupl_faster-rcnn_r50_coco-10p.py',
    '../_base_/detectors/fcos_r50.py',
]
_base_.model.detector = _base_.pop('detector')

model = dict(
    detector=dict(bbox_head=dict(type='UncertaintyFCOSHead')),
    filters=dict(cls=dict(score=dict(thr=0.3)), reg=dict(score=dict(thr=0.3))),
    terms=dict(pseudo=dict(weight=2.0)))
optim_wrapper = dict(clip_grad=dict(max_norm=35))
