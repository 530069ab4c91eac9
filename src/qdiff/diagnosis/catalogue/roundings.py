"""The known roundings: differences that are no bug. One declaration each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from qdiff.diagnosis.catalogue import fixes
from qdiff.diagnosis.catalogue.caches import RoundedCache, in_numpy
from qdiff.diagnosis.catalogue.quantizers import (
    WHOLE_ROW,
    Affine,
    Anchored,
    Float8,
    Quantizer,
    Uneven,
)
from qdiff.diagnosis.catalogue.rope import narrow_angles
from qdiff.diagnosis.emulation.emulator import F32_NUMERICS
from qdiff.diagnosis.emulation.forward import Angles, Change, Forward, unchanged
from qdiff.graph import ExpertMatMul, MatMul, Quantize, Round
from qdiff.numerics.presets import NUMERICS
from qdiff.numerics.rounding import BFLOAT, HALF, INT16, Q4_0, Q8_0, FloatRounding, Rounding
from qdiff.numerics.rules import MatMulRule, Numerics

ACTIVATIONS = "activation-quantization"
HALF_PRECISION = "half-precision"
CACHE = "cache-quantization"
ORDER = "summation-order"
ROUNDING_CAUSES = (ACTIVATIONS, HALF_PRECISION, CACHE, ORDER)
CURES = {
    ACTIVATIONS: fixes.WIDER_ACTIVATIONS,
    HALF_PRECISION: fixes.WIDER_FLOATS,
    CACHE: fixes.WIDER_CACHE,
}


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
    # It blurs the model as many bugs do, so it must fit better than its own mirror image.
    coarse: bool = False
    # Roundings of about one size. The rest are tried only if the first has about the run's.
    kin: str | None = None
    even: bool = True  # Whether its first rows show how large it is in later ones.


def _rule(name: str, rule: MatMulRule) -> Numerics:
    return replace(F32_NUMERICS, name=name, matmul=lambda *_: rule)


def _throughout(rounding: FloatRounding, forward: Forward) -> Forward:
    nodes = forward.graph.nodes
    routes = {
        node.inputs[1] for node in nodes if isinstance(node.op, ExpertMatMul)
    }  # They hold ids.
    whole = routes | {node.name for node in nodes if isinstance(node.op, Quantize)}
    return forward.then(lambda node: [] if node.name in whole else [Round(rounding)])


def rounded_activations(rounding: Rounding, forward: Forward) -> Forward:
    """They stay floats, so that any bug can be put on top."""
    read = {node.inputs[0] for node in forward.graph.nodes if node.op.matrices}
    return in_numpy(forward.then(lambda node: [Round(rounding)] * (node.name in read)))


def _activations() -> Iterator[KnownRounding]:
    for kind in (Quantizer("int8"), Float8("FP8")):
        for block in (WHOLE_ROW, 128, 64, 32):
            name = f"{kind.name} activations by {f'groups of {block}' if block else 'token'}"
            change = partial(rounded_activations, replace(kind, block=block))
            kin = f"{kind.name} groups" if block else None
            coarse = isinstance(kind, Float8) or not block
            yield KnownRounding(name, (ACTIVATIONS,), F32_NUMERICS, change, coarse=coarse, kin=kin)


def _cache(words: str, cache: RoundedCache, bits: int) -> KnownRounding:
    name = words + " that the first call does not read" * cache.unread_at_first
    rounding = KnownRounding(name, (CACHE,), F32_NUMERICS, cache, even=not cache.unread_at_first)
    return replace(rounding, steady=bits == 8, coarse=bits < 8, kin=f"{bits} bits")


def _caches() -> Iterator[KnownRounding]:
    """`bits` is how fine the steps are: FP8's are those of a 5-bit integer."""
    q4_1, q5_1 = Affine("Q4_1", limit=15), Affine("Q5_1", limit=31)
    for kind, bits in ((Q8_0, 8), (Q4_0, 4), (q4_1, 4)):
        yield _cache(f"a rotated {kind.name} cache", RoundedCache(kind, kind, rotated=True), bits)
        yield _cache(f"a {kind.name} cache", RoundedCache(kind, kind), bits)
    for kind, bits in ((replace(Q4_0, name="Q5_0", limit=16), 5), (q5_1, 5), (Uneven("IQ4_NL"), 4)):
        yield _cache(f"a rotated {kind.name} cache", RoundedCache(kind, kind, rotated=True), bits)
    yield _cache("a rotated Q8_0 cache with Q4_0 values", RoundedCache(Q8_0, Q4_0, rotated=True), 5)
    for bits in (8, 4):
        kind = Anchored(f"{bits}-bit", 64, 2**bits - 1)
        yield _cache(f"a cache of {bits} bits as in MLX", RoundedCache(kind, kind), bits)
    for kind, bits in (
        (Quantizer("int8", WHOLE_ROW), 8),
        (Affine("uint8", WHOLE_ROW, 255), 8),
        (Float8("FP8", WHOLE_ROW, scaled=False), 5),
    ):
        for is_late in (False, True):
            cache = RoundedCache(kind, kind, unread_at_first=is_late)
            yield _cache(f"a cache in {kind.name}", cache, bits)
    e5m2 = Float8("FP8", WHOLE_ROW, 57344, mantissa=2, least_exponent=-14, scaled=False)
    yield _cache("a cache in FP8 (E5M2)", RoundedCache(e5m2, e5m2), 4)


def _caches_beside_activations() -> Iterator[KnownRounding]:
    """A Q8_0 cache can be as noisy as rounded activations, so each would blur the other's sign."""
    for rotated in (True, False):
        name = f"a{' rotated' * rotated} Q8_0 cache and activations in the weights' float type"
        change = RoundedCache(Q8_0, Q8_0, Q8_0, rotated)  # On a CPU, ggml rounds queries too.
        yield KnownRounding(name, (CACHE, HALF_PRECISION), _WIDE_CPU, change, quantized=False)
    cuda = replace(NUMERICS["llamacpp-cuda"], cache="f32", query_rounding=None)
    for where, numerics, queries in (
        ("as in ggml on a CPU", _WIDE_CPU, Q8_0),
        ("as in ggml on CUDA", cuda, None),
        ("outside batches", replace(_BLAS, cache="f32", query_rounding=None), Q8_0),
    ):
        name = f"8-bit activations {where}, and a rotated Q8_0 cache"
        change = RoundedCache(Q8_0, Q8_0, queries, rotated=True)
        yield KnownRounding(name, (ACTIVATIONS, CACHE), numerics, change, quantized=True)


def _narrow_parts() -> Iterator[KnownRounding]:
    def table(narrow: FloatRounding) -> Angles:
        return lambda *span: narrow.floats(narrow_angles(None, None)(*span))

    for narrow, name in ((HALF, "f16"), (BFLOAT, "BF16")):
        late = RoundedCache(narrow, narrow, unread_at_first=True)
        for words, change in (
            (f"a cache in {name} that the first call does not read", late),
            (f"RoPE's tables in {name}", partial(Forward.with_angles, angles=table(narrow))),
        ):
            rounding = _half(words, F32_NUMERICS, change, steady=True)
            yield replace(rounding, narrow=narrow, even=change is not late)
    change = partial(Forward.with_angles, angles=narrow_angles(HALF, None))
    yield replace(_half("RoPE's frequencies in f16", F32_NUMERICS, change, steady=True), even=False)


_CPU = NUMERICS["llamacpp-cpu"]
_WIDE_CPU = replace(_CPU, cache="f32", query_rounding=None)  # For a cache of another type.
_BLAS = NUMERICS["llamacpp-cpu:blas"]
_NEON = NUMERICS["llamacpp-cpu:neon"]
_VULKAN = NUMERICS["llamacpp-vulkan"]


def _half(
    name: str, numerics: Numerics, change: Change = unchanged, steady: bool = False
) -> KnownRounding:
    return KnownRounding(name, (HALF_PRECISION,), numerics, change, narrow=HALF, steady=steady)


def _cached(name: str, numerics: Numerics) -> KnownRounding:
    return replace(_half(name, numerics, steady=True), traceable=True)


def _single_products(forward: Forward) -> Forward:
    """A GPU without matrix units rounds the sum after each product, not after each sixteen."""
    return forward.alter(MatMul, lambda op: replace(op, span=1) if op.half_total else op)


def _eight(name: str, numerics: Numerics) -> KnownRounding:
    return KnownRounding(name, (ACTIVATIONS,), numerics, quantized=True, traceable=True)


FLOAT32 = KnownRounding(
    "float32",
    (ORDER,),
    _rule("float32", MatMulRule(span=32)),
    partial(Forward.with_angles, angles=narrow_angles(None, None)),
)
EIGHT_BIT = replace(_eight("8-bit activations", _rule("8-bit", MatMulRule(Q8_0))), quantized=None)
EXACT = KnownRounding("16-bit integer activations", (ACTIVATIONS,), NUMERICS["exact"], steady=True)
# Roundings that no engine has. They show the shape of noise, and share none with an engine's.
PROBES = tuple(
    _rule(f"probe {limit}", MatMulRule(replace(INT16, name="probe", limit=limit)))
    for limit in (1009, 1201, 1399, 1601)
)
# Twice as fast as float32, and 250 times as fine as 8 bits: enough for a glimpse of a large error.
QUICK = _rule("quick", MatMulRule(INT16))
# Four times 8-bit noise, which flips a router wherever that noise well might.
FLIPPING = _rule("flipping", MatMulRule(replace(INT16, name="probe", limit=31)))

COMMON = (
    FLOAT32,
    EXACT,
    _cached("an f16 cache", replace(F32_NUMERICS, cache="f16")),
    replace(_half("f16 weights in batches", NUMERICS["candle-metal"], steady=True), quantized=True),
    _half("f16 operands in batches and an f16 cache", NUMERICS["llamacpp-metal"]),
    replace(_half("activations in the weights' float type", _CPU), quantized=False),
    replace(_half("BF16 throughout", F32_NUMERICS, partial(_throughout, BFLOAT)), narrow=BFLOAT),
    _eight("8-bit activations as in ggml on a CPU", _CPU),
    EIGHT_BIT,
)
RARE = (
    _cached("an f16 cache and queries", replace(F32_NUMERICS, cache="f16", query_rounding=HALF)),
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
    replace(_half("BF16 activations", _rule("BF16", MatMulRule(BFLOAT))), narrow=BFLOAT),
    _half("f16 activations", _rule("f16 activations", MatMulRule(HALF))),
    _half("f16 sums in batches", _VULKAN),
    _half("f16 sums of single products in batches", _VULKAN, _single_products),
    replace(_half("f16 sums as in ggml on Arm", _NEON), quantized=False),
    _eight("8-bit activations outside batches", _BLAS),
    replace(
        _half("activations in the weights' float type outside batches", _BLAS), quantized=False
    ),
    _eight("8-bit activations as in ggml on CUDA", NUMERICS["llamacpp-cuda"]),
    _eight("8-bit activations as in candle on CUDA", NUMERICS["candle-cuda"]),
    *_narrow_parts(),
    *_caches(),
    *_caches_beside_activations(),
    *_activations(),
)
ROUNDINGS = (*COMMON, *(replace(rounding, common=False) for rounding in RARE))
