"""The test cases of operations for which a back end has no kernel yet.

The conformance suite holds a back end to refusing these by name, and to running all others.
"""

_NEW = {"Route", "ExpertMatMul", "Combine", "Convolve", "Scan"}
_VARIANTS = {*(f"Attention-{i}" for i in range(3, 7)), *(f"Rope-{i}" for i in range(2, 6))}

# By back end: "Kind" for all of an operation's cases, or "Kind-2" for its third.
GAPS = {
    "cpu": set(),
    "cuda": set(),
    "webgpu": set(),
}
