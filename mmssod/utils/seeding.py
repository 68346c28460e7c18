"""Seeding of the global random number generators."""

import random
from collections.abc import Sequence

import numpy as np
import torch


def seed_cpu_generators(entropy: Sequence[int]) -> int:
    """Seed the global Python, NumPy and PyTorch CPU generators, which transforms sample from.

    Returns:
        The 32-bit seed derived from `entropy`.
    """
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    np.random.seed(seed)
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    return seed
