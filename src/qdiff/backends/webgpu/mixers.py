"""The launches of the operations that keep a state: attention and the recurrences."""

from collections.abc import Iterator

from qdiff import graph as ops
from qdiff.backends.webgpu.device import QUERIES
from qdiff.backends.webgpu.layout import ceil_div, pitch
from qdiff.backends.webgpu.plan import Grid, Launch, Options, Planner, Value
from qdiff.backends.webgpu.rows import RowKernel, formula_source, rotation_options
from qdiff.backends.webgpu.step import NO_WINDOW, Step
from qdiff.graph import Node
from qdiff.numerics.exact import sink_states

SCAN_COLUMNS = 16  # In a workgroup. It divides every head's values.


def attention(planner: Planner, node: Node, op: ops.Attention) -> Iterator[Launch]:
    q, k, v = (planner.graph.named[name] for name in node.inputs)
    fixed: Options = {"exact": planner.exact, "head_size": op.head_size}
    storing = fixed | {"rotated": ()}
    sources = {"q": q.name, "k": k.name, "v": v.name}
    if isinstance(q.op, ops.Rope) and q.name in planner.absorbed:
        sources |= {"q": q.inputs[0], "k": k.inputs[0], "angles": q.inputs[1]}
        storing |= rotation_options(q.op, "q", "k")
    attending = fixed | {"unrolled": planner.tuning.is_hardware, "has_sinks": bool(op.sinks)}
    attending["cap"] = formula_source(op.capping) if op.cap else None
    if op.sinks:
        sink_states(op.sinks.floats())  # It refuses sinks that are not finite.
    sharers, records = op.heads // op.kv_heads, 4 * op.heads * (op.head_size + 4)
    queries = Value(f"{node.name}~queries", "tokens", records)
    parts = Value(f"{node.name}~parts", "parts", records)
    window = min(op.window or NO_WINDOW, NO_WINDOW)
    shape = {"heads": op.heads, "kv_heads": op.kv_heads, "scale": op.scale, "window": window}

    def store(step: Step) -> tuple[Options, Grid]:
        return storing, (sharers + 2, op.kv_heads, step.tokens)

    def attend(step: Step) -> tuple[Options, Grid]:
        groups = step.runs * ceil_div(step.longest * sharers, QUERIES)
        return attending, (groups, op.kv_heads, step.tiles(op.window) if step.split else 1)

    values = {binding: planner.value(name) for binding, name in sources.items()}
    yield Launch("store", store, shape, values | {"queries": queries}, "tokens", op.state)
    buffers = {"queries": queries, "parts": parts, **planner.weights(sinks=op.sinks)}
    yield Launch("attend", attend, shape, buffers, "tokens", op.state)
    yield planner.rows(node, RowKernel("join", shape=shape, options=fixed), [parts])


def convolve(planner: Planner, node: Node, op: ops.Convolve) -> Iterator[Launch]:
    options = {"exact": planner.exact, "taps": op.taps, "silu": op.silu, "has_bias": bool(op.bias)}
    values = {"x": planner.value(node.inputs[0]), "y": planner.value(node.name)}
    yield Launch(
        "convolve",
        lambda step: (options, (ceil_div(op.channels, 64), len(step.segments), 1)),
        {"channels": op.channels},
        values | planner.weights(weights=op.weights, bias=op.bias),
        "tokens",
        op.state,
    )


def scan(planner: Planner, node: Node, op: ops.Scan) -> Iterator[Launch]:
    values = dict(zip(("x", "decays", "betas"), map(planner.value, node.inputs), strict=True))
    keys = Value(f"{node.name}~keys", "tokens", 8 * op.key_heads * op.key_size)
    fixed = {"exact": planner.exact, "key_size": op.key_size, "corrects": op.epsilon is not None}
    shape = {
        "heads": op.heads,
        "key_heads": op.key_heads,
        "value_size": op.value_size,
        "x_pitch": values["x"].row_bytes // 4,
        "gates_pitch": pitch(op.heads),
        "tiled": op.tiled,
        "scale": op.scale,
        "epsilon": op.epsilon or 0,
    }
    yield Launch(
        "scan_keys",
        lambda step: (fixed, (ceil_div(2 * op.key_heads, 8), step.tokens, 1)),
        shape,
        {"x": values["x"], "keys": keys},
        "tokens",
    )
    options = fixed | {"columns": SCAN_COLUMNS, "has_skip": bool(op.skip)}
    yield Launch(
        "scan",
        lambda step: (options, (op.value_size // SCAN_COLUMNS, op.heads, len(step.segments))),
        shape,
        values | {"keys": keys, "y": planner.value(node.name)} | planner.weights(skip=op.skip),
        "tokens",
        op.state,
    )
