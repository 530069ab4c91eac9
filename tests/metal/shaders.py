"""Compiles WGSL as a Mac would, but for this CPU: naga writes Metal, and Clang uses fast math."""

import ctypes
import functools
import hashlib
import math
import os
import re
import subprocess
import threading
from pathlib import Path

HERE = Path(__file__).parent
BUILD = Path(os.environ["QDIFF_METAL_BUILD"])  # Where `.ci/variant metal` has installed naga.
TRANSLATE = """
import { readFileSync } from "node:fs";
import { translate } from "naga-wasm";
const source = readFileSync(0, "utf8");
console.log(translate({ from: "wgsl", to: "msl", source, options: { langVersion: [2, 3] } }));
"""
CLANG = ["clang++", "-xc++", "-std=c++17", "-shared", "-fPIC", "-w"]
# It fuses, reorders, and approximates divisions and roots. Without -nostdlib, loading a kernel
# would flush the subnormals of the whole process.
FAST_MATH = ["-O2", "-march=native", "-ffast-math", "-ffp-contract=fast", "-mrecip=all"]
AS_METAL = ["-Xclang", "-cl-single-precision-constant", "-fno-strict-aliasing", "-fno-exceptions"]
KERNEL = [*FAST_MATH, *AS_METAL, "-nostdlib", f"-I{HERE}/include"]
BUILT_INS = {
    "threadgroup_position_in_grid": "group",
    "thread_position_in_threadgroup": "local",
    "thread_position_in_grid": "group * size + local",
    "thread_index_in_threadgroup": "index",
}
_one_at_a_time = threading.Lock()


class Refused(Exception):
    """What a Mac would not compile or run."""


class Shader:
    def __init__(self, wgsl):
        declared = re.findall(r"@group\((\d)\) @binding\((\d+)\) var<(\w+)", wgsl)
        self.bindings = [(int(group), int(index)) for group, index, _ in declared]
        self.storage_buffers = sum(space == "storage" for *_, space in declared)
        names = re.findall(r"@binding\(\d+\) var<[^>]*> (\w+)", wgsl)
        size = _workgroup_size(wgsl)
        self.threads = math.prod(size)
        metal = _made(".metal", wgsl, lambda path: path.write_text(_translate(wgsl)))
        _threads()
        self._library = ctypes.CDLL(_compile(_with_entry(metal.read_text(), names, size), KERNEL))
        self.threadgroup_bytes = self._library.threadgroup_bytes()

    def dispatch(self, addresses, grid):
        buffers = (ctypes.c_void_p * len(addresses))(*addresses)
        with _one_at_a_time:
            if not _threads().dispatch(self._library.entry, buffers, self.threads, *grid):
                raise Refused("only some threads of a group reach a barrier")


def _workgroup_size(wgsl):
    words = re.search(r"@workgroup_size\((.*?)\)", wgsl)[1].split(", ")
    constants = dict(re.findall(r"^const (\w+) = (\d+)u;", wgsl, re.MULTILINE))
    return [int(constants.get(word, word)) for word in [*words, "1", "1"][:3]]


def _with_entry(metal, buffers, size):
    """Adds a function of C that calls the kernel with what Metal would pass it."""
    parameters = re.search(r"kernel void main_\((.*?)\n\) \{", metal, re.DOTALL)[1].split("\n,")
    arguments, shared = [], []
    for parameter in parameters:
        kind, name, role = re.fullmatch(r"\s*(.*) (\w+)(?: \[\[(.*)\]\])?", parameter).groups()
        if role in BUILT_INS:
            arguments.append(BUILT_INS[role])
        elif kind.startswith("threadgroup"):
            shared.append((kind.rstrip("&"), f"shared_{name}"))
            arguments.append(shared[-1][1])
        elif name == "_buffer_sizes":
            arguments.append("{}")  # Only checks of bounds read them, and this naga writes none.
        else:
            # naga adds a suffix to a name that is taken.
            index = buffers.index(name if name in buffers else re.sub(r"_\d*$", "", name))
            arguments.append(f"*({kind.rstrip('&')}*)buffers[{index}]")
    x, y, z = size
    # A vector's constructors are macros here, which only another macro can stand for.
    metal = re.sub(r"typedef (metal::\w+\d) (\w+);", r"#define \2 \1", metal)
    return f"""{metal}
{"".join(f"static {kind} {name};" for kind, name in shared)}
extern "C" int threadgroup_bytes() {{  // Metal rounds each variable up to 16 bytes.
  return 0 {"".join(f" + (sizeof {name} + 15) / 16 * 16" for _, name in shared)};
}}
extern "C" void entry(void* const* buffers, const uint* place, uint index) {{
  const uint3 group{{place[0], place[1], place[2]}}, size{{{x}, {y}, {z}}};
  const uint3 local{{index % {x}, index / {x} % {y}, index / {x * y}}};
  main_({", ".join(arguments)});
}}
"""


def _translate(wgsl):
    return _run(["node", "--input-type=module", "--eval", TRANSLATE], wgsl)


def _compile(source, flags):
    key = repr((source, flags, (HERE / "include" / "metal_stdlib").read_text()))
    return str(_made(".so", key, lambda path: _run([*CLANG, *flags, "-", "-o", path], source)))


@functools.cache
def _threads():
    source = (HERE / "threads.cpp").read_text()
    library = ctypes.CDLL(_compile(source, ["-O2"]), ctypes.RTLD_GLOBAL)
    library.dispatch.restype = ctypes.c_bool
    return library


def _made(suffix, key, make):
    path = BUILD / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}{suffix}"
    if not path.exists():
        make(scratch := path.with_suffix(f".{os.getpid()}.part"))
        scratch.replace(path)
    return path


def _run(command, text):
    done = subprocess.run(command, input=text, capture_output=True, text=True, cwd=BUILD)
    if done.returncode:
        raise Refused(done.stderr)
    return done.stdout
