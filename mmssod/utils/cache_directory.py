"""Size-bounded disk caches that processes share: of directories, and of single files."""

import fcntl
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

ENTRY_NAME = re.compile(r'[0-9a-f]{64}-\w+')  # Nothing else is ever deleted.
LEASE_SUFFIX = '.lease'


class CacheDirectory:
    """Least-recently-used eviction that skips the entries which a live process has pinned.

    A process lists its entries in a lease file that it keeps locked. The kernel releases the lock
    when the process and its forked workers have exited, even after SIGKILL.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        (path / 'locks').mkdir(parents=True, exist_ok=True)
        with self.lock('leases'):
            descriptor, _ = tempfile.mkstemp(LEASE_SUFFIX, dir=path)
            self._lease = open(descriptor, 'w')  # noqa: SIM115  (open until the process exits)
            fcntl.flock(self._lease, fcntl.LOCK_EX)

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Hold the exclusive lock `name`, after waiting for other processes to release it."""
        with open(self.path / 'locks' / name, 'w') as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def pin_entries(self, names: Iterable[str]) -> None:
        """Protect the entries, which need not exist yet, until this process exits."""
        with self.lock('leases'):
            print(*names, file=self._lease, flush=True)

    def evict_entries(self, max_bytes: float) -> None:
        """Delete unpinned entries, oldest modification time first, down to `max_bytes` in all."""
        with self.lock('leases'):
            pinned_names = self._read_pinned_names()
            entries = [path for path in self.path.iterdir() if ENTRY_NAME.fullmatch(path.name)]
            sizes = {path: _get_directory_size(path) for path in entries}
            total_bytes = sum(sizes.values())
            unpinned_paths = (path for path in entries if path.name not in pinned_names)
            for path in sorted(unpinned_paths, key=lambda path: path.stat().st_mtime_ns):
                if total_bytes <= max_bytes:
                    break
                shutil.rmtree(path)
                total_bytes -= sizes[path]

    def _read_pinned_names(self) -> set[str]:
        """Return the names in the live leases, and delete the leases of exited processes."""
        names = set()
        for path in self.path.glob(f'*{LEASE_SUFFIX}'):
            with open(path) as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    names.update(file.read().split())
                else:
                    path.unlink()
        return names


@cache
def open_cache_directory(path: Path) -> CacheDirectory:
    """Return this process's `CacheDirectory` for `path`."""
    return CacheDirectory(path)


def evict_files(paths: Iterable[Path], get_limit: Callable[[int], float]) -> int:
    """Delete files, oldest modification time first, and return the bytes that remain.

    Args:
        paths: The entries of a cache.
        get_limit: Maps their total size in bytes to the size that may remain.
    """
    entries = []
    for path in paths:
        with suppress(FileNotFoundError):  # Another process has evicted it.
            file_stat = path.stat()
            entries.append((file_stat.st_mtime_ns, file_stat.st_size, path))
    total_bytes = sum(size for _, size, _ in entries)
    max_bytes = get_limit(total_bytes)
    for _, size, path in sorted(entries):
        if total_bytes <= max_bytes:
            break
        with suppress(OSError):  # The cache may be read-only.
            path.unlink(missing_ok=True)
            total_bytes -= size
    return total_bytes


def _get_directory_size(directory: Path) -> int:
    try:
        return sum(path.stat().st_size for path in directory.iterdir())
    except FileNotFoundError:  # Another process is writing this pinned entry.
        return 0
