"""The memory check under the resource limits that `ulimit` and cluster schedulers set."""

import subprocess
import sys

import pytest

# A subprocess keeps the limit away from pytest. It prints the outcome of the check and of the allocation for each size.
SCRIPT = """
import mmap, re, resource, sys
from pathlib import Path
from cellsde._checks import require_memory

limit_name, usage_field, headroom, *sizes = sys.argv[1:]
used_bytes = 1024 * int(re.search(rf"{usage_field}:\\s+(\\d+) kB", Path("/proc/self/status").read_text())[1])
limit = getattr(resource, limit_name)
resource.setrlimit(limit, (used_bytes + int(headroom), resource.getrlimit(limit)[1]))
for size in map(int, sizes):
    try:
        require_memory("The array", size, "")
        print("accepted")
    except ValueError:
        print("rejected")
    try:
        mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE).close()
        print("allocated")
    except OSError:
        print("failed")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces these limits.")
@pytest.mark.parametrize(("limit_name", "usage_field"), [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")])
def test_memory_check_agrees_with_kernel_under_resource_limit(limit_name, usage_field):
    headroom, smaller_size, larger_size = (str(mebibytes * 2**20) for mebibytes in (200, 180, 220))
    command = [sys.executable, "-c", SCRIPT, limit_name, usage_field, headroom, smaller_size, larger_size]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.split() == ["accepted", "allocated", "rejected", "failed"]
