# BCCD's three types of blood cell, with three labeled images a class.
data = dict(
    root='data/bccd',
    classes=None,
    fold=1,
    scale=(320, 240),
    labeled=dict(path='Annotations', images='JPEGImages'),
    split_version=1,  # As in the other benchmarks.
    hold_out=dict(share=0.2, seed=0),
    split=dict(type='PerClass', images=3))
val_evaluator = dict(type='CocoAP')
