"""The activation functions of `exact`. Each operator is one float32 operation: see formula.py."""

from qdiff.numerics.exact import LOG2_E
from qdiff.numerics.formula import Term, exp2

GELU = 2.3022082, 0.10294324  # 2 * sqrt(2 / pi) * log2(e) * (1, 0.044715)


def silu(x: Term) -> Term:
    return x / (1 + exp2(-(x * LOG2_E)))


def gelu(x: Term) -> Term:
    return x / (1 + exp2(-(x * (GELU[0] + GELU[1] * (x * x)))))
