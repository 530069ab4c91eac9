"""The start-up probe: a device must give NumPy's bits on one small layer before it runs `exact`.

A shader compiler may fuse a multiply with an add, reorder a sum, approximate a division or a
square root, or flush a subnormal scale. Each changes some of the probe's results. An operation
that the layer lacks is probed on its first test case, when a model needs it. The sampler is
held to the host's, on a few rows.
"""

import functools
from collections.abc import Iterable, Iterator

import numpy as np

from qdiff import graph as ops
from qdiff.arrays import Floats
from qdiff.backends.cases import cases_of, graph_of
from qdiff.backends.drawing import draw_on_host
from qdiff.backends.interface import Backend, Segment, new_cache
from qdiff.backends.numpy import NumpyBackend
from qdiff.errors import QdiffError
from qdiff.files.tensor import Tensor
from qdiff.graph import Graph, Node, Op
from qdiff.graph.builder import Builder
from qdiff.host import default_floats
from qdiff.making.random_weights import random_vector, seeded_tensor
from qdiff.numerics import exact
from qdiff.numerics.sampling import Sampling
from qdiff.numerics.setup import Setup

WIDTH, HIDDEN = 256, 512  # Two chunks in the last product, so that their order counts.
HEADS, HEAD_SIZE = 4, 64
# Tokens and wanted tokens: a prefill that crosses a tile of keys, then a decode step.
STEPS = ((exact.TILE + 2, 24), (1, 1))
VOCABULARY = 5000  # More than one workgroup takes.
SAMPLINGS = Sampling(), Sampling(8, top_p=0.9), Sampling(8, 300, 0.95, 0.01)

Kind = type[Op] | None  # None is the whole layer.

_passed: dict[tuple[type, str], set[Kind]] = {}


def require_exact(backend: Backend, kinds: Iterable[type[Op]] = ()) -> None:
    """Raise unless the kernels give the defined bits, on the layer and for operations of `kinds`.

    Nothing is probed twice on a device.
    """
    passed = _passed.setdefault((type(backend), backend.description), set())
    for kind in None, *kinds:
        if kind in passed:
            continue
        found = difference(backend, graph) if (graph := graph_for(backend, kind)) else None
        if found := found or (None if kind else _drawing_difference(backend)):
            raise QdiffError(
                f"{backend.description} failed the probe for exact: {found}. "
                "Run exact on the CPU or f32 on this device, or try another driver."
            )
        passed.update([kind] if kind else [None, *(type(node.op) for node in _layer().nodes)])


@default_floats()
def graph_for(backend: Backend, kind: Kind) -> Graph | None:
    """What probes an operation, if `exact` has it and the back end has a kernel for it."""
    if kind is None:
        return _layer()
    graph = graph_of(case) if (case := next(cases_of(kind), None)) else None
    return graph if graph and backend.has_kernel(graph, graph.named["y"]) else None


@default_floats()
def difference(backend: Backend, graph: Graph) -> str | None:
    """Where the kernels first depart from the definition, if they do."""
    # The graph runs first as a model's would, with the back end's fusions.
    if found := _first_difference(backend, graph):
        taps = [n.name for n in graph.nodes if not isinstance(n.op, ops.Input | ops.Quantize)]
        return _first_difference(backend, graph.part(taps)) or found
    return None


def _first_difference(backend: Backend, graph: Graph) -> str | None:
    steps = zip(STEPS, _run(NumpyBackend(), graph), _run(backend, graph), strict=True)
    for (tokens, _), expected, found in steps:
        for name in graph.outputs:
            wrong = np.count_nonzero(expected[name].view(np.uint32) != found[name].view(np.uint32))
            if wrong:
                return (
                    f"{type(graph.named[name].op).__name__} ({name}) differs in {wrong} of "
                    f"{expected[name].size} values in {'prefill' if tokens > 1 else 'decode'}"
                )
    return None


@default_floats()
def _drawing_difference(backend: Backend) -> str | None:
    build = Builder(Setup.parse("exact"))
    x = build.input("x", VOCABULARY)
    program = backend.compile(build.graph(build.node("logits", ops.Last(), x)))
    if not hasattr(program, "draw"):
        return None
    draws = [sampling.draw(position) for sampling in SAMPLINGS for position in range(2)]
    rows = _input(x, 0, len(draws))
    found = program.draw({"x": rows}, [Segment(None, 0, len(rows), len(rows))], draws, True)
    expected = draw_on_host(rows, draws, True)
    if found.hashes != expected.hashes:
        return "its hashes of logits differ"
    return None if found.tokens == expected.tokens else "it draws other tokens"


def _run(backend: Backend, graph: Graph) -> Iterator[dict[str, Floats]]:
    program, start = backend.compile(graph), 0
    cache = new_cache(backend, graph, sum(tokens for tokens, _ in STEPS))
    for tokens, wanted in STEPS:
        inputs = {node.name: _input(node, start, tokens) for node in graph.nodes if not node.inputs}
        yield program.run(inputs, [Segment(cache, start, tokens, wanted)])
        start += tokens


def _input(node: Node, start: int, tokens: int) -> Floats:
    x = random_vector(node.name, tokens * node.width, start, 0, 1).reshape(tokens, -1)
    # Magnitudes differ along a row, so that the order of a sum shows in its last bits.
    sizes = 0.7 if node.name == "angles" else np.ldexp(np.float32(1), np.arange(node.width) % 7 - 3)
    return exact.flush(x * sizes)


@functools.cache
def _layer() -> Graph:
    """A transformer layer, and beside it the rotation and the activation of other families."""
    build = Builder(Setup.parse("exact"))

    def vector(name: str, length: int) -> Tensor:
        return Tensor.from_floats(name, random_vector(name, length, 0, 1, 0.25))

    def norm(name: str, x: Node, size: int) -> Node:
        return build.node(name, ops.Norm(vector(name, size), 1e-5), x)

    def linear(name: str, x: Node, format: str, rows: int, bias: bool = False) -> Node:
        # At this gain every Q6_K block has a subnormal float16 scale.
        weights = seeded_tensor(name, format, (rows, x.width), gain=0.75)
        return build.matmul(name, x, weights, vector(name, rows) if bias else None, 1)

    x, angles = build.input("embed", WIDTH), build.input("angles", HEAD_SIZE)
    y = norm("attn_norm", x, WIDTH)
    q = norm("attn_q_norm", linear("attn_q", y, "Q4_K", HEADS * HEAD_SIZE), HEAD_SIZE)
    k = norm("attn_k_norm", linear("attn_k", y, "Q4_K", HEAD_SIZE), HEAD_SIZE)
    v = linear("attn_v", y, "Q6_K", HEAD_SIZE, bias=True)
    q = build.node("rope_q", ops.Rope(HEAD_SIZE, "neighbours"), q, angles)
    k = build.node("rope_k", ops.Rope(HEAD_SIZE, "neighbours"), k, angles)
    y = build.node("attn", ops.Attention(0, HEADS, 1, HEAD_SIZE, HEAD_SIZE**-0.5), q, k, v)
    halves = build.node("rope_halves", ops.Rope(HEAD_SIZE, "halves"), x, angles)
    gelu = build.node("gelu", ops.Gate("gelu"), x, halves)

    x, y = (build.node(f"{z.name}~last", ops.Last(), z) for z in (x, y))
    x = build.node("ffn_input", ops.Add(), x, linear("attn_output", y, "Q4_K", WIDTH))
    y = norm("ffn_norm", x, WIDTH)
    gate, up = (linear(name, y, "Q4_K", HIDDEN) for name in ("ffn_gate", "ffn_up"))
    y = build.node("ffn_act", ops.Gate("silu"), gate, up)
    out = build.node("out", ops.Add(), x, linear("ffn_down", y, "Q6_K", WIDTH))
    return build.graph(gelu, out)
