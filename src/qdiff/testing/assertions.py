"""Assertions that hold on any honest device, and fail on a bug."""

import functools
import os
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from qdiff.arrays import Array
from qdiff.diagnosis.judge import Judge
from qdiff.diagnosis.results import Diagnosis
from qdiff.diagnosis.thresholds import NEAR_TIE
from qdiff.engine.model import GREEDY, Model
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.reports.terminal.diagnosis import plain_text
from qdiff.runs import shapes
from qdiff.runs.recording import as_prompt
from qdiff.runs.run import Run
from qdiff.sources import open_model
from qdiff.text.prompt import Prompt
from qdiff.text.tokenizer import Tokenizer

ModelOrJudge = str | os.PathLike[str] | ModelFile | Model | Judge

# No engine quantizes its cache unasked, and the error of a 4-bit one is wide enough to hide a bug.
USUAL = ("activation-quantization", "half-precision")
# Two honest draws of 8-bit noise on a few tokens can differ in size by nearly this much.
SPREADS = 3.0


def assert_logits_close(
    logits: Any,
    tokens: Any,
    model: ModelOrJudge,
    *,
    allow: Iterable[str] | None = None,
    batch_sizes: Any = None,
) -> Diagnosis:
    """Assert that `logits`, for the last positions of `tokens`, are right up to rounding.

    `allow` names the acceptable roundings by their causes; by default all but a quantized cache.
    `batch_sizes` gives the tokens in each call of the engine; by default there was one call.
    """
    __tracebackhide__ = True
    judge, ids = judge_of(model, allow), shapes.integers("tokens", as_array(tokens), 1)
    calls = np.array([len(ids)]) if batch_sizes is None else as_array(batch_sizes)
    run = Run(ids, as_array(logits), prompt_length=len(ids), batch_sizes=calls, followed=True)
    found = judge.diagnose(run)
    if found.verdict == "bug":
        _fail("The logits are wrong.", found)
    if found.verdict == "inconclusive":
        # No bug can be shown, so the size of the error decides.
        tolerance = SPREADS * max(spread.error for spread in judge.spreads(ids.tolist()))
        if found.error is None or not found.error <= tolerance:
            _fail(
                f"The logits are beyond the tolerance, {tolerance:.2g} RMS on these tokens.", found
            )
    return found


def assert_greedy_text(
    output: Any, prompt: Any, model: ModelOrJudge, *, allow: Iterable[str] | None = None
) -> Diagnosis:
    """Assert that each token of `output` is the model's best there, or in a near tie with it.

    `output` is text or ids. `prompt` is ids, a `Prompt`, or a message for the chat template.
    """
    __tracebackhide__ = True
    found = diagnose_output(output, prompt, judge_of(model, allow))
    for index, choice in enumerate(found.choices, 1):
        if not choice.margin >= -NEAR_TIE * choice.noise:
            _fail(f"The text forks at token {index}, which is no near tie.", found)
    if found.verdict == "bug":
        _fail("The text is wrong.", found)
    return found


def diagnose_output(output: Any, prompt: Any, judge: Judge) -> Diagnosis:
    if not isinstance(prompt, str | Prompt):
        prompt = shapes.integers("the prompt", as_array(prompt), 1).tolist()
    given = as_prompt(prompt, judge.file, _tokenizer(judge.file))
    if isinstance(output, str):
        return judge.diagnose_text(given, output, greedy=True)
    ids = shapes.integers("the output", as_array(output), 1).tolist()
    if not ids:
        raise QdiffError("the output is empty. Give the ids that the engine chose.")
    tokens = np.array([*given.ids, *ids[:-1]])
    return judge.diagnose(
        Run(tokens, prompt_length=len(given.ids), next_token=ids[-1], sampling=GREEDY)
    )


def as_array(value: Any) -> Array:
    """NumPy's view of a list, an array, a torch tensor on any device, or a list of those."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        value = [as_array(part) for part in value]
    try:
        return np.asarray(value)
    except ValueError:
        raise QdiffError("the rows have different lengths. Give one array.") from None


def judge_of(model: ModelOrJudge, allow: Iterable[str] | None) -> Judge:
    if isinstance(model, Judge):
        if allow is not None:
            raise QdiffError("a Judge has its own allowed roundings. Give `allow` to it instead.")
        return model
    causes = frozenset(USUAL if allow is None else [allow] if isinstance(allow, str) else allow)
    file = model.file if isinstance(model, Model) else model
    file = open_model(file)
    stamps = tuple((path.resolve(), path.stat().st_mtime_ns) for path in file.paths)
    key = stamps or id(file), causes
    if key not in _latest:
        _latest.clear()
        _latest[key] = Judge(file, allow=causes)
    return _latest[key]


# A judge takes a while to load, and holds a model's worth of memory. So exactly one is kept.
_latest: dict[object, Judge] = {}
_tokenizer = functools.lru_cache(1)(Tokenizer)


def _fail(headline: str, found: Diagnosis) -> NoReturn:
    __tracebackhide__ = True
    raise AssertionError(f"{headline}\n\n{plain_text(found)}")
