"""A failing operation with its inputs, as a small run file."""

import os
from pathlib import Path

import numpy as np

from qdiff.arrays import Array, Floats
from qdiff.diagnosis.results import Reproducer
from qdiff.diagnosis.taps.replay import HEAD, Replay
from qdiff.families.forward import angle_inputs
from qdiff.graph import MatMul, Node, Norm, Rope
from qdiff.runs.containers import write_container
from qdiff.runs.run import VERSION

LEAST_TOKENS = 8
WEIGHT_ROWS = 32


def cut_reproducer(replay: Replay, tap: str, errors: Floats) -> Reproducer:
    """Keep the tokens up to the first that shows the failure well. `errors` has one for each."""
    run, errors = replay.run, np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
    shown = int(np.argmax(errors >= errors.max() / 2)) + 1
    # The head's rows may be any positions, so it is kept whole.
    dropped = 0 if tap == HEAD else max(0, len(errors) - max(shown, LEAST_TOKENS))
    count = len(run.tokens) - dropped

    def cut(rows: Floats) -> Floats:
        return np.array(rows[: len(rows) - dropped])

    arrays: dict[str, Array] = {"tokens": run.tokens[:count].astype(np.int32)}
    ends = np.minimum(np.cumsum(replay.batch_sizes), count)
    arrays["batch_sizes"] = np.diff(np.unique(ends), prepend=0).astype(np.int32)
    arrays |= {name: cut(run.taps[name]) for name in replay.stretches[tap][1]}
    nodes = replay.nodes(tap)
    if tap == HEAD:
        assert run.logits is not None
        worst = int(errors.argmax())
        arrays |= {
            HEAD: np.array(run.logits[worst : worst + 1]),
            "positions": run.row_positions[[worst]],
        }
    else:
        arrays[tap] = cut(run.taps[tap])
        arrays["expected"] = cut(replay.floats[tap][-len(run.taps[tap]) :])
        if len(nodes) == 1:
            arrays |= _operands(replay, nodes[0], arrays[tap] - arrays["expected"], count)
    notes = {
        "qdiff_version": str(VERSION),
        "reproduces": tap,
        "inputs": ", ".join(replay.stretches[tap][1]) or "tokens",
        "operation": "; ".join(map(_in_words, reversed(nodes[:20]))) or "embedding",
    }
    notes |= {key: note for key in ("engine", "model_sha256") if (note := getattr(run, key))}
    return Reproducer(tap, arrays, notes)


def save_reproducer(reproducer: Reproducer, path: str | os.PathLike[str]) -> None:
    """Write safetensors, or `.npz` if the name ends so. `qdiff diagnose` replays the file."""
    write_container(Path(path), reproducer.arrays, reproducer.notes)


def _operands(replay: Replay, node: Node, error: Floats, count: int) -> dict[str, Array]:
    """What the operation reads besides its inputs, so that the file is of use without the model."""
    match op := node.op:
        case Norm():
            return {"weight": np.array(op.weight.floats())}
        case Rope():
            rotations = {name: r for r, name in angle_inputs(replay.model.architecture).items()}
            return {"angles": rotations[node.inputs[1]].angles(0, count).astype(np.float32)}
        case MatMul():
            tensor = op.weights.tensor
            rows = np.sort(np.argsort(np.abs(error).max(0))[-WEIGHT_ROWS:])
            packed = tensor.data[rows]
            bias = {"bias": op.bias.floats()[rows]} if op.bias else {}
            return {"rows": rows, "packed": packed, "weight": tensor.format.decode(packed), **bias}
    return {}


def _in_words(node: Node) -> str:
    match op := node.op:
        case Norm():
            return f"Norm(epsilon={op.epsilon:.3g})"
        case MatMul():
            return f"MatMul({op.weights.tensor.name}, {op.weights.tensor.format.name})"
    return repr(op)
