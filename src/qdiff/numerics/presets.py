"""Every named set of numerics. A preset is an engine's roundings, emulated on any machine."""

from collections.abc import Callable
from dataclasses import replace

from qdiff.files.formats import Format
from qdiff.numerics import exact
from qdiff.numerics.rounding import BFLOAT, HALF, INT16, Q8_0, Q8_1, Q8_K, BlockRounding
from qdiff.numerics.rules import MatMulRule, Numerics

Policy = Callable[[Format, int], MatMulRule]

CANDLE = "candle 0.11.0"
LLAMA_CPP = "llama.cpp 0c1e570"

FLOAT = MatMulRule()
GPU_FLOAT = MatMulRule(span=32)  # A GPU sums across its lanes, so in another order than a CPU.
WITH_MINIMUMS = ("Q4_1", "Q5_1")
WITH_ZERO_POINT = ("Q4_0", "Q5_0")
REPACKED_ON_ARM = ("Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "MXFP4")


def _partners(q8_0: BlockRounding, q8_1: BlockRounding, q8_k: BlockRounding) -> Policy:
    """The CPU kernels of ggml and candle pair each block format with one activation format."""

    def policy(weights: Format, tokens: int) -> MatMulRule:
        if weights.is_float:
            return FLOAT
        if weights.name in WITH_MINIMUMS:
            return MatMulRule(q8_1)
        return MatMulRule(q8_k if weights.block == 256 else q8_0)

    return policy


def _candle_cpu(q8_k: BlockRounding) -> Policy:
    return _partners(Q8_0, replace(Q8_1, totals="half-operands"), q8_k)


def _candle_metal(weights: Format, tokens: int) -> MatMulRule:
    if tokens == 1 or weights.is_float:
        return GPU_FLOAT
    return replace(GPU_FLOAT, weights="f16-nibbles")


def _cuda_vector(weights: Format) -> MatMulRule:
    """ggml's CUDA kernel for a few tokens. K-quants sum the codes; the others sum the inputs."""
    rounding = replace(Q8_1, totals="codes" if weights.block == 256 else "inputs")
    return MatMulRule(rounding, uncentred=weights.name in WITH_ZERO_POINT)


def _cuda_matrix(weights: Format) -> MatMulRule:
    """ggml's tensor-core kernel. The scale stays in f32, unless it shares a word with a sum."""
    rounding = replace(Q8_1, from_extreme="factor", totals="codes")
    if weights.name in (*WITH_MINIMUMS, "Q4_K", "Q5_K"):
        rounding = replace(rounding, totals="inputs")
    elif weights.name == "Q2_K":
        rounding = replace(rounding, block=64)
    elif weights.name != "Q4_0":
        rounding = replace(rounding, half_scale=False)
    # It takes zero points off in integers. Against the codes' sum, a minimum does the same.
    return MatMulRule(rounding, uncentred=weights.name in WITH_ZERO_POINT)


def _candle_cuda(weights: Format, tokens: int) -> MatMulRule:
    if weights.is_float:
        return GPU_FLOAT
    return _cuda_vector(weights) if tokens <= 8 else _cuda_matrix(weights)


def _llamacpp_cpu(q8_0: BlockRounding, blas: bool = False) -> Policy:
    q8_1 = replace(q8_0, name="Q8_1", totals="half")
    quantized = _partners(q8_0, q8_1, replace(Q8_K, ties="even"))

    def policy(weights: Format, tokens: int) -> MatMulRule:
        if blas and tokens >= 32:
            return FLOAT
        if weights.is_float:
            return MatMulRule({"F16": HALF, "BF16": BFLOAT}.get(weights.name))
        return quantized(weights, tokens)

    return policy


def _llamacpp_metal(weights: Format, tokens: int) -> MatMulRule:
    if tokens <= 8:
        return GPU_FLOAT
    if weights.name == "BF16":
        return replace(GPU_FLOAT, activations=BFLOAT)
    return replace(GPU_FLOAT, activations=HALF, weights="f16-nibbles")


def _llamacpp_neon(weights: Format, tokens: int) -> MatMulRule:
    if weights.name == "F16":
        # Sums are kept in half, in 32 lanes or, from 8 tokens, in 8. One sum in half that takes
        # as many columns at a time has an error of the same size.
        return MatMulRule(HALF, span=32 if tokens < 8 else 8, half_total=True)
    return _llamacpp_cpu(replace(Q8_0, ties="even"))(weights, tokens)


def _llamacpp_mac(weights: Format, tokens: int) -> MatMulRule:
    """With `-ngl 0`, a large batch still goes to Metal, unless the CPU has repacked its weights."""
    on_metal = tokens >= 32 and weights.name not in REPACKED_ON_ARM
    return (_llamacpp_metal if on_metal else _llamacpp_neon)(weights, tokens)


def _llamacpp_cuda(weights: Format, tokens: int) -> MatMulRule:
    if weights.name == "F16" and tokens > 16:  # cuBLAS, which is told to sum in half.
        return MatMulRule(HALF, span=16, half_total=True)
    if weights.is_float:
        rounding = {"F16": HALF, "BF16": BFLOAT if tokens > 1 else None}.get(weights.name)
        return replace(GPU_FLOAT, activations=rounding)
    return _cuda_vector(weights) if tokens <= 8 else _cuda_matrix(weights)


def _llamacpp_vulkan(integer_dot: bool) -> Policy:
    def policy(weights: Format, tokens: int) -> MatMulRule:
        is_float_vector = weights.name == "Q6_K" and tokens <= 8
        if integer_dot and not weights.is_float and not is_float_vector:
            return MatMulRule(Q8_1, uncentred=weights.name in WITH_ZERO_POINT)
        if tokens <= 8:
            return GPU_FLOAT
        return MatMulRule(HALF, weights="f16", span=16, half_total=True)

    return policy


def _candle(name: str, summary: str, matmul: Policy) -> Numerics:
    return Numerics(name, summary, matmul, emulates=CANDLE)


def _llamacpp(name: str, summary: str, matmul: Policy) -> Numerics:
    return Numerics(
        name,
        summary,
        matmul,
        emulates=LLAMA_CPP,
        cache="f16",
        query_rounding=HALF,
        narrows="last-layer",
    )


EXACT = Numerics(
    "exact",
    "the same bits on every device",
    lambda *_: MatMulRule(INT16),
    arithmetic="exact",
    version=exact.VERSION,
)

NUMERICS = {
    numerics.name: numerics
    for numerics in (
        EXACT,
        *(
            replace(EXACT, name=f"exact:{n}", summary="exact, with its version pinned", version=n)
            for n in exact.OWN_INTEGERS
        ),
        Numerics("reference", "float64: the file's true answer", lambda *_: FLOAT, "float64"),
        Numerics("f32", "float32, with no activation rounding", lambda *_: FLOAT),
        _candle("candle-cpu", "8-bit activations", _candle_cpu(Q8_K)),
        replace(
            _candle(
                "candle-cpu:0.10",
                "with the older Q8_K scale of -128",
                _candle_cpu(replace(Q8_K, limit=128, lopsided=True)),
            ),
            emulates="candle 0.10.2",
        ),
        _candle("candle-metal", "weights in half from two tokens", _candle_metal),
        _candle("candle-cuda", "Q8_1 activations", _candle_cuda),
        _llamacpp(
            "llamacpp-cpu",
            "8-bit activations as on AVX2, f16 cache",
            _llamacpp_cpu(replace(Q8_0, from_extreme="both", ties="even")),
        ),
        _llamacpp("llamacpp-cpu:neon", "as on Arm", _llamacpp_neon),
        _llamacpp("llamacpp-cpu:mac", "as on a Mac: partly Metal from 32 tokens", _llamacpp_mac),
        _llamacpp("llamacpp-cpu:scalar", "as with no vector unit", _llamacpp_cpu(Q8_0)),
        _llamacpp(
            "llamacpp-cpu:blas",
            "float products from 32 tokens",
            _llamacpp_cpu(replace(Q8_0, from_extreme="both", ties="even"), blas=True),
        ),
        _llamacpp("llamacpp-metal", "half operands from nine tokens, f16 cache", _llamacpp_metal),
        _llamacpp("llamacpp-cuda", "Q8_1 activations, f16 cache", _llamacpp_cuda),
        _llamacpp(
            "llamacpp-vulkan",
            "half operands and sums from nine tokens, f16 cache",
            _llamacpp_vulkan(integer_dot=False),
        ),
        _llamacpp(
            "llamacpp-vulkan:int8",
            "Q8_1 activations, on a device with integer dot products",
            _llamacpp_vulkan(integer_dot=True),
        ),
    )
}
