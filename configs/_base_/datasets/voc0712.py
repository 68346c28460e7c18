# VOC 2007 trainval labeled, VOC 2012 trainval unlabeled, VOC 2007 test tested.
data = dict(
    root='data/VOCdevkit',
    classes=None,
    fold=1,
    split_version=1,  # As in the papers, near-duplicates of validation images stay in.
    scale=(1333, 800),
    labeled=dict(path='VOC2007/ImageSets/Main/trainval.txt'),
    unlabeled=dict(voc12=dict(path='VOC2012/ImageSets/Main/trainval.txt')),
    val=dict(path='VOC2007/ImageSets/Main/test.txt'))
val_evaluator = dict(type='VocAP')
