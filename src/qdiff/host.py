"""What the operating system says about this machine."""

import math
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import qdiff._native as _native


@cache
def cpu_name() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return _sysctl("machdep.cpu.brand_string") or platform.machine()


@cache
def default_threads() -> int:
    """One for each physical core that this process may use; on a Mac, each performance core."""
    if cores := _sysctl("hw.perflevel0.physicalcpu"):
        return int(cores)
    count = os.cpu_count() or 1
    with suppress(OSError, AttributeError):
        cpus = os.sched_getaffinity(0)
        count = len(cpus)
        siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        count = len({Path(siblings.format(cpu)).read_text() for cpu in cpus})
    with suppress(OSError, ValueError):  # A container's quota; "max" is none.
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count


@cache
def physical_memory() -> int:
    """In bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def default_floats() -> Iterator[None]:
    """Round to nearest and keep subnormals, whatever another library has set in this thread."""
    with _native.DefaultFloats():
        yield


def _sysctl(name: str) -> str:
    if sys.platform != "darwin":
        return ""
    command = ["/usr/sbin/sysctl", "-n", name]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
