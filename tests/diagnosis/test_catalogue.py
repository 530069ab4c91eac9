"""The catalogue's passes, and the short cuts that the search takes through them."""

from dataclasses import replace

import numpy as np
import pytest
from support.diagnosis import TOKENS, judge_for

from qdiff.diagnosis.catalogue.faults import FAULTS
from qdiff.diagnosis.catalogue.lookalikes import lookalike, missing_layers
from qdiff.diagnosis.catalogue.variants import Conditions
from qdiff.diagnosis.emulation.emulator import F32_NUMERICS, Emulator
from qdiff.diagnosis.emulation.scope import Scope
from qdiff.diagnosis.statistics.effects import Baseline, Effects

CALLS = 6, 4, 1, 1


def effects_and_variants(path):
    model, tokens = Emulator(judge_for(path).file, threads=1), TOKENS[: sum(CALLS)]
    baseline = Baseline(model, tokens, np.arange(len(tokens)))
    conditions = Conditions(model, CALLS, onset=8)
    variants = [x for fault in (*FAULTS.values(), lookalike) for x in fault.variants(conditions)]
    effects = Effects(baseline, np.arange(256)[None], lambda label: None)
    return effects, [*variants, *missing_layers(conditions)]


@pytest.mark.parametrize("shape", ["gpt-oss", "qwen35moe", "phi3"])
def test_every_variant_runs_in_other_families(seeded, shape):
    effects, variants = effects_and_variants(seeded(shape, "Q8_0"))
    felt = [variant for variant in variants if effects.effect(variant)]
    assert len(felt) > 0.6 * len(variants)


@pytest.mark.parametrize("scope", [None, Scope(6, 10, (2, 3))])
def test_a_glimpse_is_the_first_rows_of_a_whole_pass(path, scope):
    """It starts from kept keys and values or from a later layer, and stops early."""
    effects, variants = effects_and_variants(path)
    model, projection, calls = effects.model, effects.projection, [(sum(CALLS),) * 2]
    for variant in (x for x in variants[::3] if x.key != "bos"):  # That one has no scope.
        variant = replace(variant, scope=scope or variant.scope)
        logits = model.run(F32_NUMERICS, calls, variant.change, effects.tokens)["logits"]
        whole = effects.whiten(projection.error(projection.select(logits) - effects.true_values))
        glimpse = effects.glimpse(variant, pin=False, rows=8)
        glimpse = np.zeros_like(whole[:8]) if glimpse is None else glimpse
        assert np.abs(glimpse - whole[:8]).max() < 1e-2 * (1 + np.abs(whole).max()), variant.words
