import pytest
import timm
import torch

from mmssod.apis.train import train_detector
from tests.tiny import make_tiny_config


@pytest.fixture(scope='session')
def encoder(tmp_path_factory):
    """The `encoder` argument for a tiny, randomly initialized vision transformer."""
    directory, options = (
        tmp_path_factory.mktemp('encoder'),
        dict(embed_dim=16, depth=1, num_heads=2),
    )
    torch.manual_seed(0)
    network = timm.create_model('vit_small_patch14_reg4_dinov2', **options)
    timm.models.save_for_hf(network, directory, model_args=options, safe_serialization=True)
    return f'local-dir:{directory}'


@pytest.fixture(scope='session')
def shapes_run(tmp_path_factory, shapes):
    directory = tmp_path_factory.mktemp('run')
    train_detector(make_tiny_config('supervised', shapes, directory, train_cfg__max_iters=2))
    return directory
