"""Finds libllama, and declares the few functions that a capture calls."""

import ctypes
import importlib.util
import os
import shutil
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from qdiff.capture.llamacpp.layout import Batch, Params
from qdiff.errors import QdiffError
from qdiff.host import load_library

NAMES = ("libllama.so", "libllama.dylib", "libllama.so.0", "llama.dll", "libllama.dll")
NEARBY = (".", "bin", "lib", "lib64", "build/bin", "build/bin/Release", "../lib", "../lib64")
PROGRAMS = ("llama-server", "llama-cli", "llama-bench")

FUNCTIONS: dict[str, tuple[Any, ...]] = {  # The result's type, then the arguments'.
    "llama_backend_init": (None,),
    "llama_model_default_params": (Params,),
    "llama_context_default_params": (Params,),
    "llama_model_load_from_file": (c_void_p, c_char_p, Params),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_vocab_n_tokens": (c_int32, c_void_p),
    "llama_tokenize": (c_int32, c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool),
    "llama_init_from_model": (c_void_p, c_void_p, Params),
    "llama_free": (None, c_void_p),
    "llama_n_batch": (c_int32, c_void_p),
    "llama_n_ubatch": (c_int32, c_void_p),
    "llama_decode": (c_int32, c_void_p, Batch),
    "llama_get_logits_ith": (ctypes.POINTER(ctypes.c_float), c_void_p, c_int32),
    "llama_print_system_info": (c_char_p,),
    "ggml_version": (c_char_p,),
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_dev_get": (c_void_p, c_size_t),
    "ggml_backend_dev_name": (c_char_p, c_void_p),
    "ggml_backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_get_name": (c_void_p, c_void_p),
    "ggml_op_desc": (c_char_p, c_void_p),
    "ggml_nbytes": (c_size_t, c_void_p),
}


def find_library(build: str | os.PathLike[str] | None) -> Path:
    """`build` is the library, one of llama.cpp's programs, or a folder near either."""
    for place in _usual_places() if build is None else [Path(build).expanduser()]:
        if place.is_file() and place.name.startswith(("libllama.", "llama.dll")):
            return place.absolute()
        folder = place.resolve().parent if place.is_file() else place.resolve()
        for path in (folder / nearby / name for nearby in NEARBY for name in NAMES):
            if path.is_file():
                return Path(os.path.normpath(path))
    if build is None and not any(_usual_places()):
        raise QdiffError(
            "found no llama.cpp on the PATH. Install it, or name its build folder with --build."
        )
    where = "near llama.cpp's programs on the PATH" if build is None else f"in or near {build}"
    raise QdiffError(
        f"found no libllama {where}. Name llama.cpp's build folder with --build; "
        "a static build needs -DBUILD_SHARED_LIBS=ON."
    )


def _usual_places() -> Iterator[Path]:
    yield from (Path(found) for found in map(shutil.which, PROGRAMS) if found)
    if (package := importlib.util.find_spec("llama_cpp")) and package.origin:
        yield Path(package.origin)


def open_library(path: Path) -> SimpleNamespace:
    """Each of `FUNCTIONS`, ready to call."""
    try:
        parts = load_library(path, ("ggml", "ggml-base"))
    except OSError as error:
        raise QdiffError(f"cannot load {path}: {error}. Name another with --build.") from None
    library = SimpleNamespace()
    for name, (result, *arguments) in FUNCTIONS.items():
        function = next((getattr(part, name) for part in parts if hasattr(part, name)), None)
        if function is None:
            raise QdiffError(
                f"{path} lacks {name}. Use a build from September 2025 or later, or run its "
                "llama-server and `qdiff capture server`."
            )
        function.restype, function.argtypes = result, arguments
        setattr(library, name, function)
    # Release builds keep each back end in a library of its own, beside the programs.
    for nearby in (".", "../bin", "../libexec"):
        if not library.ggml_backend_dev_count():
            library.ggml_backend_load_all_from_path(os.fsencode(path.parent / nearby))
    library.llama_backend_init()
    return library
