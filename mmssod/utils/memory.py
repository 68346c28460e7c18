"""Allocator tuning for CPU tensors, whose page faults otherwise take a sixth of a step."""

import ctypes
import functools
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
POOL_BYTES = 1500 * 2**20
MMAP_THRESHOLD_BYTES = 4 * 2**20
MAX_MAPPINGS = 65536  # glibc's default

_is_tuning_enabled = False


def enable_memory_tuning() -> None:
    """Allow inference to change this process's malloc settings, which is irreversible.

    Entry points that own their process call this; `mmssod.load` runs in the caller's and does not.
    """
    global _is_tuning_enabled
    _is_tuning_enabled = True
    use_huge_pages()


def configure_malloc_pool_if_enabled() -> None:
    if _is_tuning_enabled:
        configure_malloc_pool()


def use_huge_pages() -> None:
    """Enable huge pages, for 1/512 of the page faults. Call it before PyTorch allocates."""
    os.environ.setdefault('THP_MEM_ALLOC_ENABLE', '1')


@functools.cache
def configure_malloc_pool() -> None:
    """Make glibc reuse the pages of freed CPU tensors.

    By default it unmaps each large block when it is freed. Retaining all blocks would fragment the
    heap, since image sizes change at every step. So the heap gets a pool of `POOL_BYTES`, which is
    not resident until it is used, and a large block that does not fit is mapped separately.
    Smaller blocks can still grow the heap, which is never trimmed.
    """
    if platform.libc_ver()[0] != 'glibc':
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(POOL_BYTES))))
    libc.mallopt(M_MMAP_MAX, MAX_MAPPINGS)
    libc.mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
