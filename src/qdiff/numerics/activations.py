"""The activation functions of `exact`. Each operator is one float32 operation: see formula.py."""

from qdiff.numerics.exact import LOG2_E
from qdiff.numerics.formula import Term, exp2, maximum, minimum

GELU = 2.3022082, 0.10294324  # 2 * sqrt(2 / pi) * log2(e) * (1, 0.044715)


def silu(x: Term) -> Term:
    return x / (1 + exp2(-(x * LOG2_E)))


def gelu(x: Term) -> Term:
    return x / (1 + exp2(-(x * (GELU[0] + GELU[1] * (x * x)))))


def sigmoid(x: Term) -> Term:
    return 1 / (1 + exp2(-(x * LOG2_E)))


def soft_cap(x: Term, cap: float) -> Term:
    """`cap * tanh(x / cap)`. The constants are worked out in float64, and then rounded."""
    return cap - 2 * cap / (1 + exp2(x * (2 * float(LOG2_E) / cap)))


def softplus(x: Term) -> Term:
    """`max(x, 0) + log(1 + u)` for `u = exp(-|x|)`, by the series of `2 atanh(u / (2 + u))`."""
    u = exp2(-(minimum(abs(x), 30) * LOG2_E))  # Beyond 30 it is under the floor anyway.
    z = u / (2 + u)
    square = z * z
    series = square * (2 / 11) + 2 / 9
    for divisor in 7, 5, 3, 1:
        series = series * square + 2 / divisor
    return maximum(x, 0) + series * z
