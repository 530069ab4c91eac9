"""Chooses the instruction set and the number of threads."""

import os

import qdiff._native as _native
from qdiff.errors import QdiffError, require_count
from qdiff.host import default_threads

COMPILER: str = _native.COMPILER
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
