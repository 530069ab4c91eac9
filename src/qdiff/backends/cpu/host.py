"""What this machine's CPU is and has."""

import math
import os
import platform
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import qdiff._native as _native
from qdiff.errors import QdiffError, require_count

MAX_THREADS = 1024


def instruction_sets() -> list[str]:
    """Those that this CPU runs, best last."""
    return _native.instruction_sets()


def choose_isa(isa: str | None) -> str:
    usable = instruction_sets()
    wanted = isa or os.environ.get("QDIFF_ISA") or usable[-1]
    if wanted not in usable:
        source = "isa" if isa else "QDIFF_ISA"
        raise QdiffError(f"this CPU cannot run {source}={wanted}. Choose from {', '.join(usable)}.")
    return wanted


def choose_threads(threads: int | None) -> int:
    if threads is not None:
        require_count("the number of threads", threads, 1, MAX_THREADS)
    return threads or default_threads()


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


def _sysctl(name: str) -> str:
    if sys.platform != "darwin":
        return ""
    command = ["/usr/sbin/sysctl", "-n", name]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
