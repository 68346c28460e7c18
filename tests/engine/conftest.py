import shutil

import pytest
import torch

from mmssod.apis.train import train_detector
from tests.engine import faults  # noqa: F401
from tests.tiny import make_tiny_config


@pytest.fixture(scope='module', autouse=True)
def single_thread():
    """Use one thread, as the child processes do: floating-point sums depend on the count."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def make_config(shapes, tmp_path):
    def build_config(method='supervised', name='run', root=shapes, **options):
        return make_tiny_config(method, root, tmp_path / name, **options)

    return build_config


@pytest.fixture
def shapes_copy(shapes, tmp_path):
    """A copy of the `shapes` dataset that a test may modify."""
    return shutil.copytree(shapes, tmp_path / 'data')


@pytest.fixture(scope='session')
def finished_run(shapes, tmp_path_factory):
    """Directory of a supervised run with iter_4.pth and iter_6.pth. Treat it as read-only."""
    work_dir = tmp_path_factory.mktemp('finished') / 'run'
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    train_detector(
        make_tiny_config('supervised', shapes, work_dir, default_hooks__checkpoint__interval=2)
    )
    torch.set_num_threads(thread_count)
    return work_dir
