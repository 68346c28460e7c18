from pathlib import Path

import pytest
from hypothesis import settings

import mmssod.compat  # noqa: F401  (lets tests import mmdet in any order)

settings.register_profile('quick', derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile('quick')

# Directories and files under tests/ that get the `slow` marker, which `make test-fast` deselects.
SLOW_PATHS = (
    'analysis',
    'apis/test_cross_validation.py',
    'benchmarks',
    'cli/test_demo.py',
    'cli/test_init.py',
    'cli/test_init_weights.py',
    'cli/test_predict.py',
    'compat/test_warnings.py',
    'configs',
    'curation/test_commands.py',
    'data/test_limits.py',
    'data/test_protocols.py',
    'engine/checkpoint',
    'engine/hooks',
    'engine/optimizers',
    'engine/runner',
    'engine/test_intensity_range.py',
    'engine/test_labeler.py',
    'engine/test_refinement.py',
    'engine/test_screening.py',
    'engine/test_validation.py',
    'export',
    'gpu',
    'models/adapters/test_detectors.py',
    'models/refiners/test_pretrained_refiners.py',
    'models/test_stateful_modules.py',
    'report',
    'test_overfit.py',
    'test_release_0_1_0.py',
    'tools',
)


def pytest_itemcollected(item):
    tests_directory = Path(__file__).parent
    if any(item.path.is_relative_to(tests_directory / path) for path in SLOW_PATHS):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope='session')
def shared_data():
    """Real datasets, stored beside the checkout. Tests that need them skip when they are absent."""
    directory = Path(__file__).resolve().parents[2] / 'shared' / 'data'
    if not directory.is_dir():
        pytest.skip('the real datasets are not beside the checkout')
    return directory


@pytest.fixture(scope='session')
def shapes(tmp_path_factory):
    """The root of a small generated dataset, in the layout of `configs/demo.py`. Read-only."""
    from mmssod.data.shapes import generate_shapes_dataset

    root = tmp_path_factory.mktemp('shapes')
    generate_shapes_dataset(root, labeled=6, unlabeled=10, val=6)
    return root
