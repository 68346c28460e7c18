# With the papers' backbone weights. The same two lines work for any ResNet-50 config.
_base_ = ['soft-teacher_faster-rcnn_r50_coco-10p.py', '../_base_/backbones/r50-caffe.py']

model = _base_.pop('caffe')
