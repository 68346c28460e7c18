import tarfile

import pytest
import torch

from mmssod.compat.weights import CorruptWeightsError, read_weights
from mmssod.errors import UserError


def save_legacy(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


def test_legacy_checkpoint_round_trips(tmp_path):
    matrix = torch.randn(4, 6)
    tensors = dict(
        matrix=matrix,
        view=matrix[1:, ::2].T,
        half=torch.randn(3).half(),
        bfloat=torch.randn(3).bfloat16(),
        scalar=torch.tensor(7),
        mask=torch.tensor([True, False]),
        empty=torch.empty(0, 4),
        parameter=torch.nn.Parameter(torch.randn(2)),
    )
    meta = dict(CLASSES=('cat', 'café'), epoch=12)
    content = read_weights(save_legacy(dict(state_dict=tensors, meta=meta), tmp_path / 'a.pth'))
    assert content['meta'] == meta
    torch.testing.assert_close(content['state_dict'], tensors, rtol=0, atol=0)


def test_cuda_storage_loads_on_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, 'location_tag', lambda storage: 'cuda:3')
    path = save_legacy(dict(weight=torch.arange(3.0)), tmp_path / 'a.pth')
    assert b'cuda:3' in path.read_bytes()
    assert torch.equal(read_weights(path)['weight'], torch.arange(3.0))


def test_every_truncation_is_rejected(tmp_path):
    path = save_legacy(dict(weight=torch.ones(5), bias=torch.ones(2)), tmp_path / 'a.pth')
    content = path.read_bytes()
    for size in range(len(content)):
        path.write_bytes(content[:size])
        with pytest.raises(CorruptWeightsError):
            read_weights(path)


def test_wrong_element_count_is_rejected(tmp_path):
    path = save_legacy(dict(weight=torch.ones(5)), tmp_path / 'a.pth')
    content = bytearray(path.read_bytes())
    content[-(8 + 5 * 4)] = 4
    path.write_bytes(content)
    with pytest.raises(CorruptWeightsError):
        read_weights(path)


def test_tar_checkpoint_error_gives_conversion_command(tmp_path):
    with tarfile.open(tmp_path / 'a.pth', 'w') as archive:
        archive.addfile(tarfile.TarInfo('storages'))
    with pytest.raises(UserError, match=r'tar format.*torch\.save\(torch\.load\('):
        read_weights(tmp_path / 'a.pth')
