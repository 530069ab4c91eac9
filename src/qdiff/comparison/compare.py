"""`qdiff compare`."""

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial

from qdiff.arrays import shared_length
from qdiff.comparison.causes import can_dequantize, dequantized
from qdiff.comparison.cures import try_cures
from qdiff.comparison.inputs import Given, intended, name_sides, plan_runs, with_prompt
from qdiff.comparison.results import Comparison, Cure, Pair, Side
from qdiff.comparison.setups import SetupRunner
from qdiff.comparison.sides import pair_of, side_of
from qdiff.comparison.texts import split_text, with_margins, with_presets
from qdiff.comparison.verdicts import PairJudge
from qdiff.diagnosis.judge import Judge
from qdiff.engine.devices import real_gpu
from qdiff.engine.model import GREEDY
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.inspection.roundings import setup_notes
from qdiff.numerics.sampling import Sampling
from qdiff.numerics.setup import Setup
from qdiff.progress import Progress
from qdiff.runs.distance import distance
from qdiff.runs.run import Run
from qdiff.runs.sizes import why_not_runnable
from qdiff.sources import open_model
from qdiff.text.intended import IntendedPrompt
from qdiff.text.prompt import Prompt
from qdiff.text.tokenizer import Tokenizer

USUAL_SIDES = ("candle-cpu", "candle-metal")
SEVERITY = ("identical", "expected", "inconclusive", "bug")


def compare(
    model: str | os.PathLike[str] | ModelFile,
    sides: Sequence[Given] = (),
    prompt: str | Prompt | IntendedPrompt | Iterable[int] | Run | None = None,
    max_tokens: int | None = None,
    *,
    sampling: Sampling = GREEDY,
    reference: bool = True,
    cures: bool = True,
    threads: int | None = None,
    context: int | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Compare setups, runs, run files and text files on one prompt.

    With no sides it compares candle's CPU and Metal, and a real GPU if there is one. One side is
    compared with `reference`. The prompt and the length default to those of the first given run.
    With a `Run` as the prompt, every setup follows that run's tokens.
    """
    file = open_model(model)
    if isinstance(sides, str):
        raise QdiffError(f"the sides are one string. Give a list, such as [{sides!r}, 'exact'].")
    on_gpu, notes = ([], []) if sides else gpu_sides()
    sides = sides or [*USUAL_SIDES, *on_gpu]
    tokenizer = Tokenizer(file)
    meant = intended(prompt, file, tokenizer)
    named = name_sides([*sides, "reference"] if len(sides) == 1 else sides, file, meant)
    if reason := why_not_runnable(file):
        if not all(isinstance(side, Run) for side in named.values()):
            raise QdiffError(f"{reason} Only two run files of this model can be compared.")
        notes.append(
            "qdiff cannot run this model, so the runs are measured only against each other."
        )
    judge = cache(partial(Judge, file, threads=threads, progress=_labels(progress, file)))
    for name, side in named.items():
        if isinstance(side, Run) and side.is_text:
            named[name] = split_text(side, tokenizer) if reason else judge().transcribe(side)
    given = [side for side in named.values() if isinstance(side, Run)]
    if meant and given:
        meant = meant.dated_as(given[0].prompt_text)
    start = prompt if isinstance(prompt, Run) else meant.prompt if meant else None
    runner = plan_runs(file, tokenizer, given, start, max_tokens, sampling, context)
    runner.threads, runner.progress = threads, progress
    comparer = _Comparer(runner, named, PairJudge(runner, meant, judge), notes)
    return comparer.result(reference and not reason, cures)


def _labels(progress: Progress | None, file: ModelFile) -> Callable[[str], None] | None:
    return progress and (lambda label: progress(f"{file.path.name}: {label}", 0, 0))


def gpu_sides() -> tuple[list[str], list[str]]:
    """The sides that a real GPU adds, and a note on each GPU that could not."""
    gpu, problems = real_gpu()
    return [f"f32@{gpu}", "exact", f"exact@{gpu}"] if gpu else [], problems


class _Comparer:
    def __init__(
        self,
        runner: SetupRunner,
        named: dict[str, Setup | Run],
        judge: PairJudge,
        notes: list[str],
    ) -> None:
        self.runner, self.tokenizer = runner, runner.tokenizer
        self.judge, self.notes = judge, notes
        self.runnable = not judge.why_not_runnable
        runs = {name: run for name, run in named.items() if isinstance(run, Run)}
        sides = {
            name: side_of(name, with_prompt(run, runner.prompt), self.tokenizer)
            for name, run in runs.items()
        }
        for side in sides.values():
            self._check_prompt(side)
            self.notes += side.run.remarks
            if cut := side.run.truncation:
                self.notes.append(f"{side.name}: {cut.words} {cut.cure}")
        if self.runnable and (texts := [side for side in sides.values() if side.run.is_text]):
            sides |= {side.name: side for side in with_presets(texts, runner)}
        setups = {name: setup for name, setup in named.items() if isinstance(setup, Setup)}
        names = list(setups)
        for index in runner.order(list(setups.values())):
            sides[names[index]] = runner.run(names[index], setups[names[index]])
        self.sides = {name: sides[name] for name in named}
        self.notes += [note for s in setups.values() for note in setup_notes(s, runner.file)]

    def result(self, reference: bool, cures: bool) -> Comparison:
        runner = self.runner
        sides = list(self.sides.values())
        pairs = [self._pair(a, b) for a, b in itertools.combinations(sides, 2)]
        twins = [
            dequantized(setup, runner.file)
            for pair in pairs
            if not pair.identical
            for setup in self._setups(pair)
        ]
        runner.prepare(twins)
        presets = any(side.setup and side.setup.emulated for side in sides)
        if twins and presets and not can_dequantize(runner.file):
            self.notes.append(
                "Float32 weights would take over half of this machine's memory, so f32 stood in "
                "for the dequantized form."
            )
        judged = sorted(
            ((p, self.judge.verdict(self.sides[p.a], self.sides[p.b], p)) for p in pairs),
            key=lambda item: (SEVERITY.index(item[1].verdict), item[0].distance.rms_diff or 0),
            reverse=True,
        )
        # Of pairs about as wide as the widest, the first that was asked for is the one to explain.
        worst = [item for item in judged if item[1].verdict == judged[0][1].verdict]
        widest = worst[0][0].distance.rms_diff or 0
        wide = [item for item in worst if not (item[0].distance.rms_diff or 0) < widest / 2]
        focus, diagnosis = min(wide, key=lambda item: pairs.index(item[0]))
        causes = (cause for _, found in [(focus, diagnosis), *wide] for cause in found.causes)
        tried = self._cures(focus) if cures and diagnosis.verdict == "expected" else ()

        truth = None
        if reference and runner.anchor and any(len(side.shared.row_positions) for side in sides):
            truth = self._reference()
            sides = [replace(side, from_reference=distance(truth, side.shared)) for side in sides]
        runner.unload()
        anchored = (s.name for s in sides if runner.anchor and _same_tokens(s.run, runner.anchor))
        return Comparison(
            model=runner.file.path.name,
            prompt=runner.prompt,
            runs=tuple(sides),
            pairs=tuple(pairs),
            verdict=diagnosis.verdict,
            causes=tuple(dict.fromkeys(causes)),
            focus=focus,
            diagnosis=diagnosis,
            cures=tried,
            shared_with=next(anchored, ""),
            reference=truth,
            notes=tuple(dict.fromkeys(self.notes)),
        )

    def _setups(self, pair: Pair) -> list[Setup]:
        """Both setups, if both sides ran here."""
        a, b = self.sides[pair.a].setup, self.sides[pair.b].setup
        return [a, b] if a and b else []

    def _pair(self, a: Side, b: Side) -> Pair:
        pair = pair_of(a, b, self.tokenizer)
        return with_margins(pair, a, b, self.runner) if self.runnable else pair

    def _check_prompt(self, side: Side) -> None:
        """A run may have other ids for the prompt, which is a finding, but not another text."""
        ids, own = self.runner.prompt.ids, side.run.prompt
        texts = {
            self.tokenizer.decode(t for t in tokens if t != self.tokenizer.bos).replace(
                self.tokenizer.named_tokens.get("bos_token", ""), ""
            )
            for tokens in (ids, own)
        }
        if len({"".join(text.split()) for text in texts}) > 1:
            raise QdiffError(
                f"{side.name} has another prompt, from position "
                f"{shared_length(ids, own)} on. Compare runs of one prompt, "
                "or check this one's with `qdiff diagnose -p`."
            )

    def _cures(self, focus: Pair) -> tuple[Cure, ...]:
        if not (setups := self._setups(focus)):
            return ()
        gpu, problems = real_gpu()
        self.notes += problems
        if gpu:
            try:
                self.runner.get(Setup.parse(f"exact@{gpu}"))
            except QdiffError as error:  # The model may not fit there.
                self.notes.append(f"{gpu} is left out: {error}")
                gpu = None
        return try_cures(setups[0], setups[1], self.runner, gpu)

    def _reference(self) -> Run:
        for side in self.sides.values():
            if side.setup and str(side.setup) == "reference":
                return side.shared
        self.runner.report("Running reference")
        return self.runner.on_shared_tokens(self.runner.model(Setup.parse("reference")))


def _same_tokens(a: Run, b: Run) -> bool:
    return a.tokens.tolist() == b.tokens.tolist()
