"""Reads run files, and checks that a run is a model's."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qdiff.arrays import Array
from qdiff.errors import QdiffError
from qdiff.families.architecture import read_architecture
from qdiff.families.forward import ForwardPass
from qdiff.files.model_file import ModelFile
from qdiff.numerics.sampling import Sampling
from qdiff.numerics.setup import Setup
from qdiff.runs import shapes
from qdiff.runs.containers import read_container
from qdiff.runs.run import ARRAYS, LOGPROB_SLACK, NOTES, NUMBERS, VERSION, Run
from qdiff.runs.sizes import vocabulary_and_context, why_not_runnable
from qdiff.sources import open_model
from qdiff.text.intended import IntendedPrompt
from qdiff.text.prompt import Prompt

TAP = re.compile(r"embed|output_norm|blk\.\d+\.\w+", re.ASCII)


class UnknownVersion(QdiffError):
    pass


def load_run(
    path: str | os.PathLike[str],
    model: str | os.PathLike[str] | ModelFile | None = None,
    *,
    prompt: str | Prompt | IntendedPrompt | None = None,
) -> Run:
    """Read a run file. With `model`, refuse one that cannot be that model's.

    A server's saved response needs `model`, and the `prompt` unless it holds that itself.
    """
    file = None if model is None else open_model(model)
    run = _read(Path(path), file, prompt)
    if file is not None:
        check_run(run, file)
    return run


def load_tokens(path: Path, file: ModelFile) -> Run:
    """Read a run to follow. It may be of another file that has the same vocabulary."""
    run = replace(_read(path, file), model_sha256=None, taps={})
    check_run(run, file)
    return run


def _read(
    path: Path, file: ModelFile | None, prompt: str | Prompt | IntendedPrompt | None = None
) -> Run:
    contents = read_container(path)
    if contents is None:
        from qdiff.runs.readers import read_foreign

        return replace(read_foreign(path, file, prompt), path=path)
    try:
        return _from_contents(*contents, path)
    except QdiffError as error:
        raise type(error)(f"{path}: {error}") from None


def _from_contents(arrays: dict[str, Array], notes: dict[str, str], path: Path) -> Run:
    version = notes.get("qdiff_version", str(arrays.get("qdiff_version", VERSION)))
    if version != str(VERSION):
        raise UnknownVersion(
            f"it has the unknown format version {version!r:.20}, and this qdiff reads version "
            f"{VERSION}. Upgrade qdiff."
        )
    if "tokens" not in arrays:
        found = ", ".join(list(arrays)[:4]) or "nothing"
        raise QdiffError(
            f"it has {found:.100}, but no array named tokens. Save every id that was fed as tokens."
        )
    fields: dict[str, Any] = {name: arrays[name] for name in (*ARRAYS, *NUMBERS) if name in arrays}
    fields |= {name: notes[name] for name in NOTES if name in notes}
    if "step_hashes" in arrays:
        hashes = shapes.integers("step_hashes", arrays["step_hashes"], axes=2)
        fields["step_hashes"] = tuple(map(bytes, hashes.astype(np.uint8)))
    if "sampling" in notes:
        fields["sampling"] = _sampling(notes["sampling"])
    taps = {name: array for name, array in arrays.items() if TAP.fullmatch(name)}
    return Run(**fields, taps=taps, followed=notes.get("followed") == "true", path=path)


def _sampling(note: str) -> Sampling:
    try:
        sampling = Sampling(**json.loads(note))
        if isinstance(sampling.seed, int) and isinstance(sampling.top_k, int):
            return sampling
    except (ValueError, TypeError, RecursionError):
        pass
    raise QdiffError('sampling must be JSON, such as {"temperature": 0.8, "top_k": 40, "seed": 1}.')


def model_mismatch(run: Run, file: ModelFile) -> str | None:
    """How the model that the run names differs from `file`, if it does."""
    if run.model_sha256 is None or run.model_sha256.lower() == file.sha256():
        return None
    return (
        f"{run.name} was made with another model: its SHA-256 starts {run.model_sha256:.12}, "
        f"and that of {file.path.name} {file.sha256():.12}. Give the file that made the run."
    )


def check_run(run: Run, file: ModelFile) -> None:
    """Raise unless the run's hash, ids and widths are those of `file`."""
    if mismatch := model_mismatch(run, file):
        raise QdiffError(mismatch)
    size, cure = vocabulary_and_context(file)[0], "Give the model that made the run."

    if run.logits is not None:
        if run.logits.shape[1] != size:
            raise QdiffError(
                f"{run.name} has {run.logits.shape[1]:,} logits a row, and {file.path.name} has "
                f"a vocabulary of {size:,}. {cure}"
            )
        if run.logits[0].min() >= 0 and abs(run.logits[0].sum() - 1) < LOGPROB_SLACK:
            raise QdiffError(f"{run.name} has probabilities for logits. Save the logits instead.")
    tops = [] if run.top_ids is None else run.top_ids[run.top_ids != -1].tolist()
    for token in (*run.prompt, *run.generated, *tops):
        if not 0 <= token < size:
            raise QdiffError(
                f"{run.name} has the token id {token}, and those of {file.path.name} go from 0 "
                f"to {size - 1}. {cure}"
            )
    if run.taps and not why_not_runnable(file):
        nodes = ForwardPass(file, read_architecture(file), Setup.parse("f32"), 1, 1).build().named
        for name, tap in run.taps.items():
            if name not in nodes:
                raise QdiffError(
                    f"{run.name} has the tap {name:.60}, which {file.path.name} lacks. "
                    "Check the tap's name and the model."
                )
            if tap.shape[1] != nodes[name].width:
                raise QdiffError(
                    f"{name} in {run.name} is {tap.shape[1]} wide, and {nodes[name].width} in "
                    f"{file.path.name}. Save each tap as [tokens, width], and check the model."
                )
