"""A comparison as JSON."""

from dataclasses import asdict
from typing import Any

from qdiff.comparison.results import Comparison, Cure, Pair, Side


def as_json(comparison: Comparison) -> dict[str, Any]:
    diagnosis, focus = comparison.diagnosis, comparison.focus
    return {
        "model": comparison.model,
        "prompt_tokens": comparison.prompt.ids,
        "runs": [_side(side) for side in comparison.runs],
        "pairs": [_pair(pair) for pair in comparison.pairs],
        "verdict": comparison.verdict,
        "causes": comparison.causes,
        "focus": [focus.a, focus.b],
        "off": [(focus.a, focus.b)[index] for index in diagnosis.off],
        "summary": diagnosis.summary,
        "evidence": diagnosis.evidence,
        "next_step": diagnosis.next_step,
        "cures": [cure_as_json(cure) for cure in comparison.cures],
        "notes": comparison.notes,
    }


def cure_as_json(cure: Cure) -> dict[str, Any]:
    return {"name": cure.name, "runs": [_side(side) for side in cure.sides], **_pair(cure.pair)}


def _side(side: Side) -> dict[str, Any]:
    return {
        "name": side.name,
        "setup": str(side.setup) if side.setup else side.run.setup,
        "emulated": side.emulated,
        "generated": side.generated,
        "text": side.text,
        "presets": side.presets,
        "digest": side.run.digest,
        "machine": side.run.machine,
        "from_reference": asdict(side.from_reference) if side.from_reference else None,
        "cost": asdict(side.cost) if side.cost else None,
    }


def _pair(pair: Pair) -> dict[str, Any]:
    return {
        "a": pair.a,
        "b": pair.b,
        "identical": pair.identical,
        "fork": pair.fork,
        "candidates": [asdict(candidate) for candidate in pair.candidates],
        **asdict(pair.distance),
    }
