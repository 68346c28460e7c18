import threading
import time

from mmssod.data.files import map_files


def test_map_files_uses_threads_for_slow_io_and_preserves_order():
    def read(path):
        time.sleep(0.001)
        return path, threading.get_ident()

    paths = list(map(str, range(200)))
    results, threads = zip(*map_files(read, paths, 'Reading'))
    assert list(results) == paths
    assert len(set(threads)) > 2
