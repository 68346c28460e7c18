# VOC 07 + 12, and as further unlabeled data the COCO images that contain one of VOC's classes.
# COCO lies beside the root, as data/coco beside data/VOCdevkit.
_base_ = 'voc0712.py'
data = dict(
    unlabeled=dict(
        coco20=dict(
            path='../coco/annotations/instances_train2017.json',
            images='../coco/train2017',
            holding='coco20cls')))
