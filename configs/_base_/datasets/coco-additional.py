# All of COCO train2017 labeled, with unlabeled2017 as the unlabeled images.
_base_ = 'coco-partial.py'
data = dict(
    split=None,
    unlabeled=dict(
        coco=dict(path='annotations/image_info_unlabeled2017.json', images='unlabeled2017')))
