# NEU-DET's six steel defects, with three labeled images a class.
data = dict(
    root='data/neu-det',
    classes=None,
    fold=1,
    scale=(200, 200),
    labeled=dict(path='.'),
    split_version=1,  # The published results are for these images.
    hold_out=dict(share=0.2, seed=0),
    split=dict(type='PerClass', images=3))
val_evaluator = dict(type='CocoAP')
