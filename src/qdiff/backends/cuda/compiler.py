"""Compiles the kernels with NVRTC, and keeps the results in the user's cache."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from cuda.bindings import nvrtc

from qdiff.errors import QdiffError
from qdiff.files.grids import GRID_FORMATS, grid_words
from qdiff.numerics import exact
from qdiff.numerics.formula import Formula
from qdiff.storage import cache_folder, replacing

KERNELS = Path(__file__).with_name("kernels")
# `exact` depends on these: each operator is one IEEE operation.
IEEE = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
OPTIONS = ("--std=c++17", "-default-device", *IEEE)
CHECKSUM_BYTES = 32
SPELLINGS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "min": "smaller({}, {})",
    "max": "larger({}, {})",
    "neg": "-{}",
    "abs": "fabsf({})",
    "sqrt": "sqrtf({})",
    "exp2": "two_to({})",
}


@dataclass(frozen=True)
class Source:
    """A file of kernels, and the macros that specialize it."""

    file: str
    macros: tuple[tuple[str, int | str], ...]

    @classmethod
    def of(cls, file: str, **macros: int | str) -> "Source":
        macros = {"EXACT": 1} | macros
        return cls(file, tuple((k, v if isinstance(v, str) else int(v)) for k, v in macros.items()))


@dataclass(frozen=True)
class Target:
    """Compute capabilities, such as 90: of the GPU, and of the instructions that kernels use."""

    architecture: int
    features: int


def formula_macro(formula: Formula, arguments: Sequence[str]) -> str:
    """The body of a function that computes a formula."""
    return formula.source("const float", SPELLINGS, arguments)


@cache
def nvrtc_version() -> tuple[int, int]:
    try:
        return tuple(nvrtc.nvrtcVersion()[1:])
    except RuntimeError as error:
        raise QdiffError(
            "NVRTC, which compiles the CUDA kernels, is not installed. "
            "In qdiff's folder, run pip install '.[cuda]'."
        ) from error


def build_all(sources: Iterable[Source], target: Target) -> dict[Source, bytes]:
    """Machine code for each source: from the cache, or compiled side by side."""
    distinct = list(dict.fromkeys(sources))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(distinct, pool.map(lambda s: _cached(s, target), distinct), strict=True))


def build(source: Source, target: Target) -> bytes:
    """Compile one source, without the cache. It needs no GPU."""
    nvrtc_version()
    if target.architecture not in nvrtc.nvrtcGetSupportedArchs()[1]:
        raise QdiffError(
            f"NVRTC {nvrtc_version()[0]}.{nvrtc_version()[1]} cannot compile for compute "
            f"capability {target.architecture / 10}. Upgrade the cuda extra."
        )
    files, options = _files(), _options(target)
    names, texts = [name.encode() for name in files], list(files.values())
    _, program = nvrtc.nvrtcCreateProgram(_text(source), b"kernel", len(files), texts, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"{source} does not compile:\n{log.decode().rstrip(chr(0))}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _cached(source: Source, target: Target) -> bytes:
    recipe = repr((nvrtc_version(), source, _options(target))).encode()
    name = hashlib.sha256(b"".join([recipe, *_files().values()])).hexdigest()[:32]
    path = cache_folder() / "cuda" / f"{name}.cubin"
    with suppress(OSError):
        stored = path.read_bytes()
        # The driver trusts a cubin's offsets, so a damaged one must not reach it.
        cubin, checksum = stored[:-CHECKSUM_BYTES], stored[-CHECKSUM_BYTES:]
        if hashlib.sha256(cubin).digest() == checksum:
            return cubin
    cubin = build(source, target)
    # A cache that cannot be written only costs time.
    with suppress(QdiffError), replacing(path) as scratch:
        scratch.write_bytes(cubin + hashlib.sha256(cubin).digest())
    return cubin


def _options(target: Target) -> list[str]:
    return [*OPTIONS, f"-arch=sm_{target.architecture}", f"-DCAPABILITY={target.features}"]


def _text(source: Source) -> bytes:
    macros = "".join(f"#define {name} {value}\n" for name, value in source.macros)
    return f'{macros}{_grids(source)}#include "{source.file}"\n'.encode()


def _grids(source: Source) -> str:
    """Each format's grid, as an array. Only those of the formats that `source` names are filled."""
    named = {value for _, value in source.macros}
    words = {name: grid_words(name).tolist() if name in named else [0] for name in GRID_FORMATS}
    return "".join(
        f"__device__ const unsigned {name}_GRID[] = {{{', '.join(map(hex, entries))}}};\n"
        for name, entries in words.items()
    )


@cache
def _files() -> dict[str, bytes]:
    files = {path.name: path.read_bytes() for path in sorted(KERNELS.glob("*.cu*"))}
    return files | {"constants.cuh": _constants().encode()}


def _constants() -> str:
    """The definition's numbers as macros, so that they are written once."""
    lines = []
    for name in ("LIMIT", "FLOOR", "SCALE_FLOOR", "LOG2_E", "EXP2"):
        value = getattr(exact, name)
        literals = ", ".join(f"{float(x).hex()}f" for x in np.atleast_1d(value))
        lines.append(f"#define {name} " + (f"{{{literals}}}" if np.ndim(value) else literals))
    return "\n".join(lines) + "\n"
