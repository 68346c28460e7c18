import pytest
import torch
import torch.nn.functional as F

from mmssod.models.heads.projection import build_prediction_head, build_projection_head


def test_layer_shapes_match_ocl_table_8():
    heads = (build_projection_head(1024, 2048, 128), build_prediction_head(128, 2048))
    assert [[tuple(value.shape) for value in head.state_dict().values()] for head in heads] == [
        [(2048, 1024), (2048,), (2048,), (128, 2048)],
        [(2048, 128), (2048,), (2048,), (128, 2048)],
    ]


@pytest.mark.parametrize('rows', [0, 1, 5])
def test_output_is_equal_in_train_and_eval_mode(rows):
    head, inputs = build_projection_head(8, 16, 4), torch.randn(rows, 8)
    assert torch.equal(head.train()(inputs), head.eval()(inputs))


def test_single_row_has_bounded_gradient():
    torch.manual_seed(0)
    head = build_prediction_head(128, 2048)
    F.cosine_similarity(head(torch.randn(1, 128)), torch.randn(1, 128)).backward()
    assert all(0 < parameter.grad.norm() < 20 for parameter in head.parameters())
