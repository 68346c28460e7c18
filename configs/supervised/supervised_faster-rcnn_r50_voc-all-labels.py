# The upper bound on VOC: 2012's labels too. README.md shows how to make the VOC0712 directory.
_base_ = 'supervised_faster-rcnn_r50_voc.py'

data = dict(labeled=dict(path='VOC0712/ImageSets/Main/trainval.txt'), unlabeled=None)
