# val2014 minus minival labeled, train2014 unlabeled, minival tested: all from 2017's images.
_base_ = 'coco-partial.py'
data = dict(split=dict(_delete_=True, type='Coco35k', path='annotations/instances_val2014.json'))
