"""Collective communication: gathering rows and synchronizing errors across ranks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from mmengine.dist import all_gather, all_gather_object, get_rank, get_world_size
from torch import Tensor

from mmssod.errors import UserError


@contextmanager
def synchronize_errors() -> Iterator[None]:
    """Act as a barrier on exit, and raise one rank's `UserError` or `OSError` on all ranks."""
    try:
        yield
    except (UserError, OSError) as error:
        all_gather_object(str(error))
        raise
    for message in all_gather_object(None):
        if message is not None:
            raise UserError(message)


def all_gather_rows(rows: Tensor) -> tuple[Tensor, int]:
    """Concatenate the rows of all ranks. Every rank must call this, even with zero rows.

    Args:
        rows: this rank's rows, (N, C). N may differ between ranks.

    Returns:
        All rows in rank order, (sum of N, C), and the index of this rank's first row.
    """
    if get_world_size() == 1:
        return rows, 0
    row_counts = torch.cat(all_gather(torch.full((1,), len(rows), device=rows.device))).tolist()
    gathered = all_gather(F.pad(rows, (0, 0, 0, max(*row_counts, 1) - len(rows))))
    return torch.cat([part[:count] for part, count in zip(gathered, row_counts)]), sum(
        row_counts[: get_rank()]
    )
