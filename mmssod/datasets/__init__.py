"""Training datasets: the sampler, the augmented views and their transforms."""

import mmssod.compat  # noqa: F401  (supplies the ops that mmdet imports)

# isort: split
from mmssod.datasets import transforms
from mmssod.datasets.sampler import BatchPlan, TwoSourceSampler
from mmssod.datasets.view_dataset import ViewDataset

__all__ = ['BatchPlan', 'TwoSourceSampler', 'ViewDataset', 'transforms']
