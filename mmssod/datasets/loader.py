"""A `DataLoader` whose items are whole batches."""

import signal
from collections.abc import Generator, Iterable
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def _init_worker(worker_id: int) -> None:
    # A scheduler or Ctrl-C signals the whole process group. Workers must ignore that,
    # so that the main process can finish its step and save.
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    cv2.setNumThreads(0)


def _share_tensors(value: Any) -> None:
    if isinstance(value, torch.Tensor):
        value.share_memory_()
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _share_tensors(item)


def _move_to_shared_memory(batch: Any) -> Any:
    # In the queue's feeder thread, a full /dev/shm would drop the batch and hang the run.
    if get_worker_info() is not None:
        _share_tensors(batch)
    return batch


def build_batch_loader(
    dataset: Dataset, plans: Iterable, num_workers: int, start_method: str = 'fork'
) -> DataLoader:
    """Build a loader that yields `dataset[plan]` for each of `plans`.

    Args:
        dataset: returns a whole batch per index.
        plans: the indices, in order.
        num_workers: the number of worker processes; 0 loads in the calling process.
        start_method: the workers' multiprocessing start method. With Python's default,
            forkserver, every worker imports PyTorch again and unpickles the dataset.
    """
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=plans,
        num_workers=num_workers,
        multiprocessing_context=start_method if num_workers else None,
        collate_fn=_move_to_shared_memory,
        pin_memory=torch.cuda.is_available(),
        worker_init_fn=_init_worker,
    )


def iter_batches(loader: DataLoader) -> Generator[Any, None, None]:
    """Iterate over `loader`. Closing the generator stops the workers, which ignore SIGTERM."""
    # Workers inherit the mask, which covers them until `_init_worker` has run.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        iterator = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    try:
        yield from iterator
    finally:
        if loader.num_workers:
            try:
                iterator._shutdown_workers()  # type: ignore[attr-defined]
            finally:
                for worker in iterator._workers:  # type: ignore[attr-defined]
                    worker.kill()
