"""Translating PyTorch's resource and communication errors to `UserError` messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from mmssod.errors import UserError

OUT_OF_MEMORY_MESSAGE = (
    'Out of memory: try --amp, a smaller train_dataloader.batch_size with '
    'optim_wrapper.accumulative_counts=auto, a smaller val_dataloader.batch_size or a smaller '
    'data.scale.'
)
RANK_FAILURE_MESSAGE = (
    'Another rank has stopped or does not respond: fix the error that it reported, '
    'then continue with --resume.'
)
# The first pattern that matches the error text applies.
MESSAGES_BY_PATTERN = {
    r'shared memory|file </torch_': (
        'The loader workers ran out of shared memory: enlarge /dev/shm (docker run --shm-size), '
        'or set train_dataloader.num_workers=0 and val_dataloader.num_workers=0.'
    ),
    r"out of memory|can't allocate memory|bad_alloc|ALLOC_FAILED": OUT_OF_MEMORY_MESSAGE,
    r'DataLoader worker .* (killed|exited)': (
        'A loader worker was killed, probably for lack of memory: lower '
        'train_dataloader.num_workers, then continue with --resume.'
    ),
    r'EADDRINUSE': 'Rendezvous failed: MASTER_PORT is in use. Set PORT to a free port.',
    r'(closed|reset) by peer|gloo/transport|remote process exited': RANK_FAILURE_MESSAGE,
}


def describe_runtime_error(error: BaseException) -> str | None:
    """Return the message with a remedy for a known error, or None."""
    if isinstance(error, MemoryError):
        return OUT_OF_MEMORY_MESSAGE
    if isinstance(error, RuntimeError):
        for pattern, message in MESSAGES_BY_PATTERN.items():
            if re.search(pattern, str(error)):
                return message
    return None


@contextmanager
def translate_runtime_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if message := describe_runtime_error(error):
            raise UserError(message) from error
        raise
