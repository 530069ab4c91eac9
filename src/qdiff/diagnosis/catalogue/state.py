"""Faults of a recurrent state, which show only from an engine's second call."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from qdiff.arrays import Floats, Integers
from qdiff.backends.interface import Segment
from qdiff.diagnosis.catalogue.fixes import Fix
from qdiff.diagnosis.catalogue.variants import Conditions, Variant, fault
from qdiff.diagnosis.emulation.forward import Forward
from qdiff.graph import Convolve, Recurrence, Scan


@fault(
    "recurrent-state",
    Fix(
        "Each call must start from the state that the last one left, and write its own back.",
        llama_cpp='try `-ub 1`, then `-np 1` with `"cache_prompt": false`, then `-dev none`',
        ollama="try `OLLAMA_NUM_PARALLEL=1` for the server, then `PARAMETER num_gpu 0`",
        mlx="make the cache with `make_prompt_cache`, and assign both of a layer's states",
    ),
    in_kernels=False,
)
def recurrent_state(conditions: Conditions) -> Iterator[Variant]:
    kinds: dict[str, type[Recurrence]] = {"convolution's": Convolve, "scan's": Scan}
    kinds = {name: kind for name, kind in kinds.items() if conditions.ops(kind)}
    kinds |= {"whole recurrent": Recurrence} if len(kinds) > 1 else {}
    starts, nowhere = np.unique(conditions.call_starts), np.zeros(0, int)
    for edge in conditions.edges:
        later = starts[starts >= edge]
        for words, lost, stale in (
            (f"lost at position {edge}", np.array([edge]), nowhere),
            (f"lost at each call from position {edge} on", later, nowhere),
            (f"not written back from position {edge} on", nowhere, later),
        ):
            for name, kind in kinds.items():
                change = partial(Forward.compute, kind=kind, function=partial(_run, lost, stale))
                yield Variant((name, words, conditions.calls), f"the {name} state {words}", change)


def _run(
    lost: Integers, stale: Integers, op: Recurrence, segment: Segment, *inputs: Floats
) -> Floats:
    """At `lost` the state is cleared. At `stale` it is again what it was at the first of those."""
    if not segment.start:
        segment.cache[op.index] = np.zeros((2, op.state.floats), np.float32)
    (state, kept), rows = segment.cache[op.index], []
    for row, position in enumerate(range(segment.start, segment.start + segment.tokens)):
        if position in lost:
            state[:] = 0
        if position in stale[:1]:
            kept[:] = state
        elif position in stale:
            state[:] = kept
        rows.append(op.ideal(state, *(x[row : row + 1] for x in inputs)))
    return np.vstack(rows)
