import numpy as np
import pytest

from mmssod.data.load import load_data
from mmssod.data.splits import LABELED, SPLITS, UNLABELED
from mmssod.errors import UserError
from mmssod.evaluation import EVALUATORS, CocoAP, build_evaluator
from tests.evaluation.reference import make_random_scene


@pytest.fixture(autouse=True)
def _isolate_registries(monkeypatch):
    for registry in SPLITS, EVALUATORS:
        monkeypatch.setattr(registry, 'module_dict', dict(registry.module_dict))


def test_load_data_applies_registered_split(shapes):
    @SPLITS.register_module()
    class EveryNth:
        def __init__(self, stride):
            self.stride = stride

        def __call__(self, images, fold, usable):
            return np.where(np.arange(len(images)) % self.stride == fold, LABELED, UNLABELED)

    section = dict(root=shapes, labeled=dict(path='labeled.json'), val=dict(path='val.json'))
    data = load_data(section | dict(split=dict(type='EveryNth', stride=3)))
    assert (data.labeled.ids.tolist(), len(data.unlabeled)) == ([2, 5], 4)
    with pytest.raises(UserError, match=r'data\.split\.stride is missing'):
        load_data(section | dict(split=dict(type='EveryNth')))


def test_build_evaluator_forwards_kwargs_of_registered_subclass():
    @EVALUATORS.register_module()
    class ConfidentAP(CocoAP):
        def __init__(self, min_score=0.5, **kwargs):
            super().__init__(**kwargs)
            self.min_score = min_score

        def __call__(self, truth, detections):
            return super().__call__(truth, detections[detections.scores > self.min_score])

    truth, detections = make_random_scene(0)
    evaluator = build_evaluator(dict(type='ConfidentAP', min_score=0.7, max_detections=2))
    expected = CocoAP(max_detections=2)(truth, detections[detections.scores > 0.7])
    assert evaluator(truth, detections) == expected
    with pytest.raises(UserError, match="Did you mean 'max_detections'"):
        build_evaluator(dict(type='ConfidentAP', max_detection=2))


def test_register_module_replaces_class_only_with_force():
    replacement = type('CocoAP', (CocoAP,), {})
    with pytest.raises(UserError, match="'CocoAP' is already registered"):
        EVALUATORS.register_module()(replacement)
    EVALUATORS.register_module(force=True)(replacement)
    assert isinstance(build_evaluator(dict(type='CocoAP')), replacement)
