# Five classes of VOC 2007 trainval, with 25 labeled images: small enough for two CPU cores.
data = dict(
    root='data/VOCdevkit',
    classes=('aeroplane', 'cat', 'horse', 'motorbike', 'train'),
    subset='images',
    fold=1,
    scale=(256, 256),
    labeled=dict(path='VOC2007/ImageSets/Main/trainval.txt'),
    split_version=1,  # The published results are for these images.
    hold_out=dict(share=0.2, seed=0),
    split=dict(type='PerClass', images=5))
val_evaluator = dict(type='CocoAP', ignore_difficult=True)
