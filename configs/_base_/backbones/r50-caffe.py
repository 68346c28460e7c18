# The papers' ResNet-50: MSRA's Caffe-style weights, which read BGR pixels with no division.
# A config takes it with `model = _base_.pop('caffe')`.
caffe = dict(detector=dict(
    data_preprocessor=dict(mean=[103.53, 116.28, 123.675], std=[1.0, 1.0, 1.0], bgr_to_rgb=False),
    backbone=dict(
        style='caffe', init_cfg=dict(checkpoint='open-mmlab://detectron2/resnet50_caffe'))))
