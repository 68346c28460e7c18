import shutil

import huggingface_hub
import pytest
import safetensors.torch
import torch
import torchvision

from mmssod.compat import pretrained
from mmssod.compat.weights import CorruptWeightsError
from mmssod.errors import UserError


@pytest.fixture(scope='module')
def resnet18(tmp_path_factory):
    directory, weights = (
        tmp_path_factory.mktemp('weights'),
        torchvision.models.resnet18().state_dict(),
    )
    safetensors.torch.save_file(weights, directory / 'model.safetensors')
    return directory, weights


def load_backbone_state(source, depth=18, **options):
    from mmdet.models import ResNet

    model = ResNet(depth, init_cfg=dict(type='Pretrained', checkpoint=str(source)), **options)
    model.init_weights()
    return model.state_dict()


def test_weights_load_from_directory(resnet18):
    directory, weights = resnet18
    assert all(
        torch.equal(value, weights[name]) for name, value in load_backbone_state(directory).items()
    )


def test_shallower_weights_are_rejected(resnet18):
    with pytest.raises(UserError, match=r'fits only 5\d% of this ResNet'):
        load_backbone_state(resnet18[0], depth=34)


def test_deeper_weights_are_rejected(resnet18, tmp_path):
    weights = resnet18[1]
    extra = {k.replace('4.1', '4.2'): v for k, v in weights.items() if k.startswith('layer4.1')}
    torch.save({**weights, **extra}, tmp_path / 'deeper.pth')
    with pytest.raises(UserError, match=r'also has layer4\.2'):
        load_backbone_state(tmp_path / 'deeper.pth')


def test_download_error_suggests_local_copy(monkeypatch):
    def raise_connection_error(*args):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, 'hf_hub_download', raise_connection_error)
    with pytest.raises(UserError, match=r'Could not download hf://a/b .* local copy'):
        load_backbone_state('hf://a/b')


def test_tensor_of_another_shape_is_rejected(resnet18):
    expected = r'conv1\.weight \(expected \(64, 1, 7, 7\), found \(64, 3, 7, 7\)\)'
    with pytest.raises(UserError, match=expected):
        load_backbone_state(resnet18[0], in_channels=1)


def test_missing_parameters_are_logged_by_name(resnet18, tmp_path, monkeypatch):
    messages = []
    monkeypatch.setattr(pretrained, 'print_log', lambda message, *_: messages.append(message))
    weights = {name: value for name, value in resnet18[1].items() if name != 'conv1.weight'}
    torch.save(weights, tmp_path / 'partial.pth')
    load_backbone_state(tmp_path / 'partial.pth')
    (message,) = messages
    assert message.startswith('Loaded 99%') and message.endswith('not pretrained: conv1.weight')


@pytest.fixture
def remote_file(tmp_path, monkeypatch):
    """The path of the file that a mocked download returns for any URL."""
    path = tmp_path / 'remote.pth'
    monkeypatch.setenv('TORCH_HOME', str(tmp_path / 'cache'))
    monkeypatch.setattr(
        torch.hub, 'download_url_to_file', lambda _, target, *a, **k: shutil.copy(path, target)
    )
    return path


class FileCreatingPayload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, 'w')


@pytest.mark.parametrize('source', ['https://zoo.invalid/r18.pth', 'open-mmlab://resnet18_v1c'])
def test_download_is_cached_and_runs_no_code(source, resnet18, remote_file, tmp_path):
    content = dict(state_dict=resnet18[1], meta=FileCreatingPayload(tmp_path / 'created'))
    torch.save(content, remote_file, _use_new_zipfile_serialization=False)
    for _ in range(2):
        assert torch.equal(load_backbone_state(source)['conv1.weight'], resnet18[1]['conv1.weight'])
        remote_file.unlink(missing_ok=True)
    assert not (tmp_path / 'created').exists()


def test_corrupt_download_error_names_cached_file(remote_file):
    remote_file.write_text('<html>Not found</html>')
    with pytest.raises(CorruptWeightsError, match=r'cache/hub/checkpoints/r18\.pth'):
        load_backbone_state('https://zoo.invalid/r18.pth')
