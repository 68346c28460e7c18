"""`compile`, with back ends that need no code generation."""

import pytest
import torch
from torch._dynamo.utils import counters

from mmssod.apis.train import build_runner
from mmssod.errors import UserError
from mmssod.models.detectors.compilation import CompiledFeatures
from mmssod.utils import device
from tests.tiny import make_tiny_batch, make_tiny_config, make_tiny_model


@pytest.fixture
def config_and_model(shapes, monkeypatch):
    monkeypatch.setattr(device, 'is_on_cpu', return_false)
    torch.compiler.reset()
    counters.clear()
    cfg = make_tiny_config('soft_teacher', shapes, model__detector__backbone__norm_eval=True)
    return cfg, make_tiny_model(cfg)


def return_false(tensor):
    return False


@pytest.mark.slow
def test_compiled_step_matches_eager_with_one_graph_per_model(config_and_model):
    cfg, model = config_and_model
    keys, compiled = list(model.state_dict()), CompiledFeatures(64, backend='aot_eager')
    reference = CompiledFeatures(64, backend='eager')
    reference._function = lambda detector, images: detector.extract_feat(images)
    canvases = set()
    model.student.rpn_head.rpn_conv.register_forward_hook(
        lambda module, inputs, output: canvases.add(inputs[0].shape[2:])
    )
    for seed, scale in enumerate((128, 200, 260, 330)):
        cfg.data.scale = (scale, scale)
        batch, results = make_tiny_batch(cfg, model, seed), []
        for model.compiled_features in (compiled, reference):
            torch.manual_seed(seed)
            model.zero_grad()
            losses = model.loss(batch).losses
            sum(losses.values()).backward()
            results.append((dict(losses), [p.grad for p in model.student.parameters()]))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert list(model.state_dict()) == keys and len(canvases) > 4
    assert not counters['graph_break']
    assert counters['stats']['unique_graphs'] == 2


@pytest.mark.slow
def test_config_compiles_training_but_not_validation(shapes, tmp_path):
    torch.compiler.reset()
    counters.clear()
    cfg = make_tiny_config('supervised', shapes, tmp_path, train_cfg__max_iters=3)
    cfg.compile = dict(backend='eager', canvas_step=256)
    assert build_runner(cfg).fit()['step'] == 3
    assert not counters['graph_break'] and counters['stats']['unique_graphs'] == 1


def test_default_canvas_step_follows_the_scale():
    assert CompiledFeatures.from_config(True, (1333, 800), 32).canvas_step == 224


@pytest.mark.parametrize(
    ('cfg', 'message'),
    [
        ('yes', 'must be True, False or a dict'),
        (dict(canvas_step=100), 'multiple of .* 32, not 100'),
        (dict(backend='inducter'), r'compile\.backend'),
        (dict(backend='eager', mode='reduce-overhead'), "needs backend='inductor'"),
        (dict(fullgraph=True), 'fullgraph'),
    ],
)
def test_invalid_config_is_rejected(cfg, message):
    with pytest.raises(UserError, match=message):
        CompiledFeatures.from_config(cfg, (320, 320), 32)
