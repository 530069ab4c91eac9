"""The known roundings: differences that are no bug. One declaration each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.emulation.emulator import F32_NUMERICS
from qdiff.diagnosis.emulation.forward import Change, Forward, unchanged
from qdiff.files.formats import IQ4_LEVELS
from qdiff.files.tensor import Tensor
from qdiff.graph import Attention, MatMul, Node, Op, Quantize, Round
from qdiff.graph.weights import Weights
from qdiff.numerics.presets import NUMERICS
from qdiff.numerics.rotation import Rotation
from qdiff.numerics.rounding import (
    BFLOAT,
    HALF,
    INT16,
    Q4_0,
    Q8_0,
    BlockRounding,
    FloatRounding,
    Rounding,
)
from qdiff.numerics.rules import MatMulRule, Numerics

ACTIVATIONS = "activation-quantization"
HALF_PRECISION = "half-precision"
CACHE = "cache-quantization"
ORDER = "summation-order"
ROUNDING_CAUSES = (ACTIVATIONS, HALF_PRECISION, CACHE, ORDER)


@dataclass(frozen=True)
class KnownRounding:
    name: str
    causes: tuple[str, ...]
    numerics: Numerics
    change: Change = unchanged
    common: bool = True  # The rest are tried only when none of these fits.
    # Whether it is for files of quantized matrices, of float ones, or (None) for both.
    quantized: bool | None = None
    narrow: FloatRounding | None = None  # The 16-bit float that it rounds to.
    # Whether two engines that round so share most of their error. Rounded activations are chaotic.
    steady: bool = False
    traceable: bool = False  # Its steps are so coarse that few values are near a tie.


def _rule(name: str, rule: MatMulRule) -> Numerics:
    return replace(F32_NUMERICS, name=name, matmul=lambda *_: rule)


def float32_angles(rotation: Rotation, start: int, count: int) -> Floats:
    """Engines multiply the position by the frequency in float32."""
    cosines, sines = np.split(rotation.angles(1, 1), 2, axis=1)
    speeds, gain = np.arctan2(sines, cosines).astype(np.float32), np.hypot(sines, cosines)
    angles = np.arange(start, start + count, dtype=np.float32)[:, None] * speeds
    return np.hstack([np.cos(angles) * gain, np.sin(angles) * gain])


def _throughout(rounding: FloatRounding, forward: Forward) -> Forward:
    return forward.then(lambda node: [] if isinstance(node.op, Quantize) else [Round(rounding)])


def eight_bit_floats(forward: Forward) -> Forward:
    """8-bit activations, kept as floats so that any bug can be put on top."""
    read = {node.inputs[0] for node in forward.graph.nodes if isinstance(node.op, MatMul)}
    return forward.then(lambda node: [Round(Q8_0)] * (node.name in read))


@cache
def _hadamard(width: int, size: int) -> MatMul:
    """Mixes each run of `size` values. It is its own inverse."""
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / np.sqrt(2)
    return MatMul(Weights(Tensor.from_floats("hadamard", np.kron(np.eye(width // size), matrix))))


def _cache(
    queries: Rounding | None, keys: Rounding, values: Rounding, rotated: bool, forward: Forward
) -> Forward:
    """A quantized cache. Recent llama.cpp rotates each head first, which evens out its values."""

    cached: set[str] = set()

    def stored(name: str, x: Node, rounding: Rounding | None, size: int) -> list[Node]:
        ops: list[Op] = [Round(rounding)] if rounding else []
        if ops and rotated and size >= 64:
            ops = [_hadamard(x.width, size), *ops, _hadamard(x.width, size)]
        nodes = [x]
        for op in ops:
            nodes.append(Node(f"{name}.{len(nodes)}", op, (nodes[-1].name,), x.width))
        return nodes

    def rewrite(node: Node) -> list[Node]:
        if not isinstance(node.op, Attention):
            return [node]
        q, k, v = (forward.graph.named[name] for name in node.inputs)
        size = node.op.head_size & -node.op.head_size
        qs = stored(f"{node.name}~queries", q, queries, size)
        ks = stored(f"{node.name}~keys", k, keys, size)
        vs = stored(f"{node.name}~values", v, values, min(size, 64))
        cached.update(x.name for x in (*ks[1:], *vs[1:]))
        inputs = qs[-1].name, ks[-1].name, vs[-1].name
        return [*qs[1:], *ks[1:], *vs[1:], replace(node, inputs=inputs)]

    return replace(forward.rewrite(rewrite), cached=frozenset(cached)).compute(
        Round, lambda op, _, x: op.rounding.floats(x), lambda op: isinstance(op.rounding, _Levels)
    )


@dataclass(frozen=True)
class _Levels(BlockRounding):
    """Cache formats that no back end rounds to: with a minimum, or IQ4_NL's uneven steps."""

    def floats(self, x: Floats) -> Floats:
        blocks = x.reshape(-1, self.block)
        if self.name == "IQ4_NL":
            extreme = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1)
            scaled = np.nan_to_num(blocks / extreme * IQ4_LEVELS[0])
            edges = (IQ4_LEVELS[1:].astype(np.float32) + IQ4_LEVELS[:-1]) / 2
            codes = IQ4_LEVELS[np.searchsorted(edges, scaled)].astype(np.float32)
            weighted = np.square(blocks) * codes
            scale = (weighted * blocks).sum(1) / (weighted * codes).sum(1)
            return (np.nan_to_num(scale)[:, None] * codes).reshape(x.shape)
        least = blocks.min(1, keepdims=True)
        step = (blocks.max(1, keepdims=True) - least) / self.limit
        return (np.rint(np.nan_to_num((blocks - least) / step)) * step + least).reshape(x.shape)


def _caches() -> Iterator[KnownRounding]:
    q4_1, q5_1, iq4_nl = _Levels("Q4_1", limit=15), _Levels("Q5_1", limit=31), _Levels("IQ4_NL")
    q5_0 = replace(Q4_0, name="Q5_0", limit=16)
    for keys, values, rotated in (
        *((kind, kind, rotated) for kind in (Q8_0, Q4_0, q4_1) for rotated in (True, False)),
        *((kind, kind, True) for kind in (q5_0, q5_1, iq4_nl)),
        (Q8_0, Q4_0, True),
    ):
        name = f"a{' rotated' * rotated} {keys.name} cache"
        name += f" with {values.name} values" * (values != keys)
        change = partial(_cache, None, keys, values, rotated)
        yield KnownRounding(name, (CACHE,), F32_NUMERICS, change, steady=values == Q8_0)


def _caches_beside_activations() -> Iterator[KnownRounding]:
    """A Q8_0 cache can be as noisy as rounded activations, so each would blur the other's sign."""
    for rotated in (True, False):
        name = f"a{' rotated' * rotated} Q8_0 cache and activations in the weights' float type"
        change = partial(_cache, Q8_0, Q8_0, Q8_0, rotated)  # On a CPU, ggml rounds queries too.
        yield KnownRounding(name, (CACHE, HALF_PRECISION), _WIDE_CPU, change, quantized=False)
    cuda = replace(NUMERICS["llamacpp-cuda"], cache="f32", query_rounding=None)
    for device, numerics, queries in (("a CPU", _WIDE_CPU, Q8_0), ("CUDA", cuda, None)):
        name = f"8-bit activations as in ggml on {device}, and a rotated Q8_0 cache"
        change = partial(_cache, queries, Q8_0, Q8_0, True)
        yield KnownRounding(name, (ACTIVATIONS, CACHE), numerics, change, quantized=True)


_CPU = NUMERICS["llamacpp-cpu"]
_WIDE_CPU = replace(_CPU, cache="f32", query_rounding=None)  # For a cache of another type.
_BLAS = NUMERICS["llamacpp-cpu:blas"]
_VULKAN = NUMERICS["llamacpp-vulkan"]


def _half(
    name: str, numerics: Numerics, change: Change = unchanged, steady: bool = False
) -> KnownRounding:
    return KnownRounding(name, (HALF_PRECISION,), numerics, change, narrow=HALF, steady=steady)


def _single_products(forward: Forward) -> Forward:
    """A GPU without matrix units rounds the sum after each product, not after each sixteen."""
    return forward.alter(MatMul, lambda op: replace(op, span=1) if op.half_total else op)


def _eight(name: str, numerics: Numerics) -> KnownRounding:
    return KnownRounding(name, (ACTIVATIONS,), numerics, quantized=True, traceable=True)


FLOAT32 = KnownRounding(
    "float32",
    (ORDER,),
    _rule("float32", MatMulRule(span=32)),
    lambda forward: replace(forward, angles=float32_angles),
)
EIGHT_BIT = replace(_eight("8-bit activations", _rule("8-bit", MatMulRule(Q8_0))), quantized=None)
EXACT = KnownRounding("16-bit integer activations", (ACTIVATIONS,), NUMERICS["exact"], steady=True)
# Roundings that no engine has. They show the shape of noise, and share none with an engine's.
PROBES = tuple(
    _rule(f"probe {limit}", MatMulRule(replace(INT16, name="probe", limit=limit)))
    for limit in (1009, 1201, 1399, 1601)
)

COMMON = (
    FLOAT32,
    EXACT,
    _half("an f16 cache", replace(F32_NUMERICS, cache="f16"), steady=True),
    replace(_half("f16 weights in batches", NUMERICS["candle-metal"], steady=True), quantized=True),
    _half("f16 operands in batches and an f16 cache", NUMERICS["llamacpp-metal"]),
    replace(_half("activations in the weights' float type", _CPU), quantized=False),
    replace(_half("BF16 throughout", F32_NUMERICS, partial(_throughout, BFLOAT)), narrow=BFLOAT),
    _eight("8-bit activations as in ggml on a CPU", _CPU),
    EIGHT_BIT,
)
RARE = (
    _half(
        "an f16 cache and queries",
        replace(F32_NUMERICS, cache="f16", query_rounding=HALF),
        steady=True,
    ),
    _half("f16 throughout", _rule("f16", MatMulRule(weights="f16")), partial(_throughout, HALF)),
    replace(
        _half("a BF16 cache", replace(F32_NUMERICS, cache_rounding=BFLOAT), steady=True),
        narrow=BFLOAT,
    ),
    KnownRounding(
        "a BF16 cache and activations in the weights' float type",
        (HALF_PRECISION,),
        replace(_WIDE_CPU, cache_rounding=BFLOAT, query_rounding=BFLOAT),
        quantized=False,
        narrow=BFLOAT,
    ),
    _half("f16 sums in batches", _VULKAN),
    _half("f16 sums of single products in batches", _VULKAN, _single_products),
    replace(_eight("8-bit activations outside batches", _BLAS), traceable=False),
    replace(
        _half("activations in the weights' float type outside batches", _BLAS), quantized=False
    ),
    _eight("8-bit activations as in ggml on CUDA", NUMERICS["llamacpp-cuda"]),
    _eight("8-bit activations as in candle on CUDA", NUMERICS["candle-cuda"]),
    *_caches(),
    *_caches_beside_activations(),
)
ROUNDINGS = (*COMMON, *(replace(rounding, common=False) for rounding in RARE))
