"""Everything in Python that differs between Linux, macOS and Windows.

The template's process loads this file by itself, so it imports only the standard library here.
"""

import errno
import io
import math
import mmap
import os
import shlex
import signal
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

if sys.platform == "win32":
    import ctypes
    import faulthandler
    import winreg

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _THIS_PROCESS = ctypes.c_void_p(-1)
    OUT_OF_TIME = 1  # The status of a process that `limit_time` has ended.
    # Arguments of `Popen`, for a child that Ctrl-C must not reach.
    OWN_GROUP: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    import resource

    OUT_OF_TIME = -signal.SIGPROF
    OWN_GROUP: dict[str, Any] = {"start_new_session": True}


@cache
def cpu_name() -> str:
    import platform

    if sys.platform == "win32":
        place = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key:
            return winreg.QueryValueEx(key, "ProcessorNameString")[0].strip()
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return _sysctl("machdep.cpu.brand_string") or platform.machine()


@cache
def default_threads() -> int:
    """One for each physical core that this process may use; on a Mac, each performance core."""
    count = os.cpu_count() or 1
    if sys.platform == "win32":
        records, size = ctypes.create_string_buffer(1 << 15), ctypes.c_ulong(1 << 15)
        allowed, unused = ctypes.c_size_t(), ctypes.c_size_t()
        _kernel.GetProcessAffinityMask(_THIS_PROCESS, ctypes.byref(allowed), ctypes.byref(unused))
        if not _kernel.GetLogicalProcessorInformation(records, ctypes.byref(size)):
            return count
        parts = struct.iter_unpack("QI20x", records.raw[: size.value])  # Kind 0 is a core.
        return sum(kind == 0 and cpus & allowed.value != 0 for cpus, kind in parts) or count
    if cores := _sysctl("hw.perflevel0.physicalcpu"):
        return int(cores)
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
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its size.
        _kernel.GlobalMemoryStatusEx(status)
        return status[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def default_floats() -> Iterator[None]:
    """Round to nearest and keep subnormals, whatever another library has set in this thread."""
    import qdiff._native as _native

    with _native.DefaultFloats():
        yield


def drop_pages(pages: mmap.mmap, start: int, end: int) -> None:
    """Take these bytes of a file's mapping out of memory. Windows does when it needs room."""
    if sys.platform != "win32":
        first = start - start % mmap.PAGESIZE
        pages.madvise(mmap.MADV_DONTNEED, first, end - first)


def ollama_stores() -> list[Path]:
    """The user's own, then the Linux service's, as its installer and as distributions set it."""
    services = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama") * (sys.platform == "linux")
    return [Path(folder).expanduser() for folder in ("~/.ollama/models", *services)]


def date_format(pattern: str) -> str:
    """For `strftime`. Windows spells the flag that drops a leading zero differently."""
    if sys.platform == "win32":
        return "%%".join(part.replace("%-", "%#") for part in pattern.split("%%"))
    return pattern


def _sysctl(name: str) -> str:
    if sys.platform != "darwin":
        return ""
    command = ["/usr/sbin/sysctl", "-n", name]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def limit_process(memory: int) -> None:
    """Raise MemoryError past `memory` bytes, and make ready for `limit_time`."""
    if sys.platform == "win32":
        _kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job = ctypes.c_void_p(_kernel.CreateJobObjectW(None, None))
        # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, with JOB_OBJECT_LIMIT_PROCESS_MEMORY.
        limits = struct.pack("16xI92xQ24x", 0x100, memory)
        is_set = _kernel.SetInformationJobObject(job, 9, limits, len(limits))
        if not (is_set and _kernel.AssignProcessToJobObject(job, _THIS_PROCESS)):
            os._exit(ctypes.get_last_error())
        sys.excepthook = lambda *_: os._exit(2)  # Python's own status would be OUT_OF_TIME.
        return
    for kind, most in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, memory):
        with suppress(ValueError, OSError):  # It is lower already, or this is macOS.
            resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))

    def check_memory(*_: object) -> None:
        if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > memory:
            raise MemoryError

    # With no handler, the timer of CPU time ends the process.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    if sys.platform == "darwin":  # It refuses so low an RLIMIT_AS, and counts ru_maxrss in bytes.
        signal.signal(signal.SIGVTALRM, check_memory)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)


def limit_time(seconds: float) -> None:
    """End this process after so much CPU time, even inside a call of C. Zero lifts the limit."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:  # This timer goes by the clock, so it leaves room for a busy machine.
        faulthandler.dump_traceback_later(3 * seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def after_fork(action: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=action)


def prepare_streams() -> None:
    """A model writes in any script, whatever the locale or the code page."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.platform == "win32":
        for stream in sys.stdout, sys.stderr:
            if isinstance(stream, io.TextIOWrapper) and not os.environ.get("PYTHONIOENCODING"):
                stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        _kernel.GetStdHandle.restype = ctypes.c_void_p
        console, mode = ctypes.c_void_p(_kernel.GetStdHandle(-11)), ctypes.c_ulong()
        if _kernel.GetConsoleMode(console, ctypes.byref(mode)):
            _kernel.SetConsoleMode(console, mode.value | 4)  # Or it prints the codes of colours.


def is_closed_pipe(error: OSError) -> bool:
    is_windows_way = sys.platform == "win32" and error.errno == errno.EINVAL and not error.filename
    return isinstance(error, BrokenPipeError) or is_windows_way


def quote(word: str) -> str:
    """As a user would type it in this system's shell."""
    if sys.platform == "win32":
        plain = word.replace("\\", "/")
        return word if shlex.quote(plain) == plain else '"{}"'.format(word.replace('"', '\\"'))
    return shlex.quote(word)


def split_words(line: str) -> list[str]:
    """As this system's shell would. On Windows a backslash belongs to a path."""
    return shlex.split(line.replace("\\", "\\\\") if sys.platform == "win32" else line)


def replace_file(source: Path, target: Path) -> None:
    """Windows refuses while either is open, as a new file briefly is in a virus scanner."""
    if sys.platform == "win32":
        for pause in 0.01, 0.1, 0.3, 1:
            with suppress(PermissionError):
                return os.replace(source, target)  # noqa: PTH105
            time.sleep(pause)
        raise PermissionError(errno.EACCES, "it is read-only, or a program has it open")
    source.replace(target)


def load_library(path: Path, parts: tuple[str, ...]) -> list[Any]:
    """Where to look for the functions of a library, and of those `parts` that it links."""
    import ctypes

    if sys.platform == "win32":
        # Mode 8 looks for what it links beside it, and then on the PATH, as its programs do.
        linked = (path.with_name(f"{lib}{part}.dll") for part in parts for lib in ("", "lib"))
        return [ctypes.CDLL(str(one), winmode=8) for one in (path, *filter(Path.exists, linked))]
    return [ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)]
