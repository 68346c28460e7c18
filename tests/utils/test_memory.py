"""Allocator settings are process-wide, so each case runs in a subprocess."""

import json
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != 'glibc', reason='requires glibc')

PROGRAM = """
import resource, sys
from mmssod.utils import memory

def get_resident_mib():
    return int(open('/proc/self/statm').read().split()[1]) * resource.getpagesize() / 2**20

memory.POOL_BYTES, start = 128 * 2**20, get_resident_mib()
if sys.argv[1] == 'True':
    memory.configure_malloc_pool()
deltas = [get_resident_mib() - start]
for block_count in (2, 2, 8):
    buffers = [b'x' * (40 * 2**20) for _ in range(block_count)]
    del buffers
    deltas.append(get_resident_mib() - start)
print(deltas)
"""


@pytest.mark.parametrize(
    ('is_enabled', 'expected_mib'), [(False, [0] * 4), (True, [0, 80, 80, 120])]
)
def test_recycle_memory_retains_freed_pages_up_to_pool_size(is_enabled, expected_mib):
    output = subprocess.check_output([sys.executable, '-c', PROGRAM, str(is_enabled)])
    assert json.loads(output) == pytest.approx(expected_mib, abs=8)
