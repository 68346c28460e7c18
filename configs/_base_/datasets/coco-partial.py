# COCO 2017 with a percentage of train2017 labeled and the rest unlabeled.
data = dict(
    root='data/coco',
    classes=None,
    fold=1,
    split_version=1,  # As in the papers, near-duplicates of validation images stay in.
    scale=(1333, 800),
    labeled=dict(path='annotations/instances_train2017.json', images='train2017'),
    val=dict(path='annotations/instances_val2017.json', images='val2017'),
    split=dict(type='Percent', percent=10))
val_evaluator = dict(type='CocoAP')
