"""The verdict on one pair of sides."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from qdiff.arrays import first_difference, shared_length
from qdiff.comparison.advice import BISECT, SAME_SAMPLER, Commands, closing_the_gap
from qdiff.comparison.causes import ONLY_ORDER, explain
from qdiff.comparison.results import Pair, Side
from qdiff.comparison.setups import SetupRunner
from qdiff.diagnosis.judge import Judge
from qdiff.diagnosis.pair import same_bits_verdict
from qdiff.diagnosis.results import PairDiagnosis
from qdiff.diagnosis.thresholds import FLOAT32_NOISE
from qdiff.numerics.setup import Setup
from qdiff.runs.distance import differing_taps, first_broken_position, scores_of
from qdiff.runs.run import Run
from qdiff.runs.sizes import why_not_runnable
from qdiff.text.intended import IntendedPrompt
from qdiff.wording import counted, figure


class PairJudge:
    def __init__(
        self, runner: SetupRunner, meant: IntendedPrompt | None, judge: Callable[[], Judge]
    ) -> None:
        self.runner, self.meant, self._judge = runner, meant, judge
        self.commands = Commands(runner.file, meant)
        self.why_not_runnable = why_not_runnable(runner.file)

    def verdict(self, a: Side, b: Side, pair: Pair) -> PairDiagnosis:
        if a.run.prompt != b.run.prompt:
            found = self._diagnosed(a, b, pair)  # It may know which side is wrong.
            return found if found.verdict == "bug" else self._tokenized_apart(a, b)
        if pair.fork is None and pair.distance.is_zero:
            return same_bits_verdict(pair.gap)
        if _breaks_exact(a.run, b.run, pair):
            return PairDiagnosis(
                "bug",
                (),
                "Both sides say that they ran exact, and so must have the same bits.",
                next_step=self.commands.verify(a, b),
            )
        is_finite = all(first_broken_position(side.run) is None for side in (a, b))
        if is_finite and a.setup and b.setup and (explained := explain(a, b, self.runner)):
            return replace(explained, next_step=closing_the_gap(a, b, explained, self.commands))
        found = self._diagnosed(a, b, pair)
        if found.verdict in ("identical", "expected") and pair.fork and pair.distance.is_zero:
            summary = "The logits have the same bits, and the runs take different tokens from them."
            return replace(
                found, verdict="expected", causes=(), summary=summary, next_step=SAME_SAMPLER
            )
        if found.verdict != "bug" and pair.fork:
            found = self._by_presets(a, b, found)
        if found.verdict == "expected" and not found.next_step:
            found = replace(found, next_step=closing_the_gap(a, b, found, self.commands))
        return replace(found, evidence=(*_unmeasured(a, b, pair), *found.evidence))

    def _diagnosed(self, a: Side, b: Side, pair: Pair) -> PairDiagnosis:
        if self.why_not_runnable:
            return self._without_reference(a, b, pair)
        self.runner.unload()
        return self._judge().compare(a.run, b.run, prompt=self.meant)

    def _by_presets(self, a: Side, b: Side, found: PairDiagnosis) -> PairDiagnosis:
        """Two texts that two presets give are explained as those presets are."""
        if not (a.presets and b.presets):
            return found
        names = a.presets[0], b.presets[0]
        first, second = (self.runner.get(Setup.parse(name)) for name in names)
        if not (explained := explain(first, second, self.runner)):
            return found
        summary = f"Emulations give both texts: {names[0]} and {names[1]}. {explained.summary}"
        evidence = (*explained.evidence, *found.evidence)
        return replace(explained, summary=summary, sides=found.sides, evidence=evidence)

    def _without_reference(self, a: Side, b: Side, pair: Pair) -> PairDiagnosis:
        """What two runs show by themselves."""
        broken = [first_broken_position(side.run) for side in (a, b)]
        if off := tuple(index for index, at in enumerate(broken) if at is not None):
            summary = f"{(a, b)[off[0]].name} has NaN or infinity after position {broken[off[0]]}."
            return PairDiagnosis("bug", ("overflow",), summary, off, next_step=BISECT)
        apart = pair.distance.rms_diff
        if apart and not pair.distance.masked and apart <= FLOAT32_NOISE * _spread(a.run):
            return ONLY_ORDER
        measured = "share no logits" if apart is None else f"are {figure(apart)} RMS apart"
        return PairDiagnosis(
            "inconclusive",
            (),
            f"The runs {measured}. qdiff cannot run this model, so it cannot tell whether rounding "
            "explains that, or which run is off.",
            next_step=self.commands.baseline(),
        )

    def _tokenized_apart(self, a: Side, b: Side) -> PairDiagnosis:
        at = shared_length(a.run.prompt, b.run.prompt)
        reads = (
            f"{side.name} has {side.run.prompt[at : at + 3]} there, "
            f"{self.runner.tokenizer.decode(side.run.prompt[at : at + 3])!r}."
            for side in (a, b)
        )
        return PairDiagnosis(
            "bug",
            ("tokenization",),
            f"The two read one prompt as different ids, from position {at} on.",
            evidence=tuple(reads),
            next_step=self.commands.right_ids(),
        )


def _spread(run: Run) -> float:
    scores = scores_of(run, 0)[1]
    return float(scores[np.isfinite(scores)].std())


def _unmeasured(a: Side, b: Side, pair: Pair) -> Iterator[str]:
    """The differences that no figure of the table shows."""
    if pair.gap:
        yield pair.gap
    if masked := pair.distance.masked:
        yield f"Only one side has minus infinity in {counted(masked, 'logit')}."
    if pair.distance.max_abs_diff == 0 and (taps := differing_taps(a.run, b.run)):
        yield f"The logits agree, but not {counted(len(taps), 'tap')}, such as {taps[0]}."


def _breaks_exact(a: Run, b: Run, pair: Pair) -> bool:
    """Whether two runs of one `exact`, on any devices, differ after the same tokens."""
    first, second = ((run.setup or "").partition("@")[0] for run in (a, b))
    if first != second or not first.startswith("exact"):
        return False
    if pair.distance.steps:
        return not pair.distance.is_zero
    return first_difference(a.step_hashes[: pair.fork], b.step_hashes[: pair.fork]) is not None
