"""A choice's receipt: as the server writes it, and as `verify` reads it from a saved response."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from qdiff.engine.model import Model
from qdiff.errors import QdiffError
from qdiff.numerics.sampling import Sampling
from qdiff.numerics.scores import Score
from qdiff.runs.reading import UnknownVersion
from qdiff.runs.run import Run
from qdiff.runs.served.reading import Part, Reader, Reading, piece_of, spelling, text_of
from qdiff.runs.served.shown import Json, Shown, ShownScore, shown_in
from qdiff.text.prompt import read_text
from qdiff.text.replies import Content, Reasoning, ToolCall
from qdiff.text.tokenizer import Tokenizer

VERSION = 1
NOTES = ("engine", "machine", "setup", "model_sha256", "digest")
# What JSON of the wrong shape raises, wherever it is first used.
MISSHAPEN = (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError)


@dataclass(frozen=True)
class Receipt:
    run: Run  # Without its texts, which are not plain decodings of its tokens.
    prompt_text: str
    reading: Reading

    def as_json(self) -> Json:
        run, reading = self.run, self.reading
        assert run.sampling
        return {
            "version": VERSION,
            **{name: getattr(run, name) for name in NOTES},
            "prompt_text": self.prompt_text,
            "prompt": run.prompt,
            "generated": run.generated,
            "step_hashes": [each.hex() for each in run.step_hashes],
            "sampling": run.sampling.as_json(),
            "reading": {
                field.name: getattr(reading, field.name)
                for field in fields(reading)
                if getattr(reading, field.name) != field.default
            },
        }


def run_of(prompt: Sequence[int], generated: Sequence[int], **rest: Any) -> Run:
    tokens = np.array([*prompt, *generated[:-1]])
    return Run(tokens, prompt_length=len(prompt), next_token=generated[-1], **rest)


@dataclass(frozen=True)
class Served:
    """A choice of a saved response."""

    receipt: Receipt
    shown: Sequence[Shown]
    agrees: bool  # Whether the response states the receipt's digest, seed, model and numerics.

    def changed(self, model: Model) -> str | None:
        """What the response shows that does not follow from the receipt's tokens, if anything."""
        try:
            return self._changed(model)
        except MISSHAPEN:
            return "form"

    def _changed(self, model: Model) -> str | None:
        run, text, tokenizer = self.receipt.run, self.receipt.prompt_text, model.tokenizer
        if not self.agrees:
            return "digest, seed or model"
        if not _spells(run.prompt, text, tokenizer):
            return "prompt text"
        reader, parts = Reader(self.receipt.reading, model.file, tokenizer, text), list[Part]()
        for count, token in enumerate(run.generated, 1):
            if reader.ended:
                return "end"
            parts += reader.push(token, count == len(run.generated))

        bos = tokenizer.named_tokens.get("bos_token", "")
        echoes = (text, text.removeprefix(bos)) if self.receipt.reading.echo else ("",)
        calls = [[p.name, _value(p.arguments)] for p in parts if isinstance(p, ToolCall)]
        for shown in self.shown:
            if shown.content not in (echo + text_of(parts, Content) for echo in echoes):
                return "text"
            if shown.tokens not in ([], run.generated):
                return "list of tokens"
            if shown.reasoning != text_of(parts, Reasoning):
                return "reasoning"
            if [[name, _value(arguments)] for name, arguments in shown.calls] != calls:
                return "tool call"
            if shown.scores and not self._has_the_scores(shown.scores, model):
                return "list of log-probabilities"
        return None

    def _has_the_scores(self, shown: list[ShownScore], model: Model) -> bool:
        run = self.receipt.run
        ids, last = run.prompt + run.generated, len(run.generated)
        if self.receipt.reading.echo:
            shown, last = shown[1:], len(ids) - 1
        # Tokens that are spelled alike share a name, so a few more than are shown may be meant.
        most = 2 * max(len(each.top) for each in shown) + 4
        scores = model.score(ids, last=last, top=most)
        return len(scores) == len(shown) and all(
            _is_shown(score, each, model.tokenizer)
            for score, each in zip(scores, shown, strict=True)
        )


def _spells(ids: list[int], text: str, tokenizer: Tokenizer) -> bool:
    """A control token's text may have been kept as text, so `encode` alone cannot tell."""
    decoded = b"".join(piece_of(token, tokenizer) for token in ids).decode(errors="replace")
    if decoded == text or tokenizer.encode(text) == ids:
        return True
    adds_spaces = tokenizer.decode(tokenizer.encode("a")) != "a"  # As SentencePiece does.
    return adds_spaces and "".join(decoded.split()) == "".join(text.split())


def _value(arguments: Any) -> str:
    """Python holds true to be 1, and JSON's text does not."""
    value = json.loads(arguments) if isinstance(arguments, str) else arguments
    return json.dumps(value, sort_keys=True)


def _is_shown(score: Score, shown: ShownScore, tokenizer: Tokenizer) -> bool:
    chosen, *top = [
        (spelling(piece_of(token, tokenizer)), logprob)
        for token, logprob in ((score.token, score.logprob), *score.top)
    ]
    return chosen == (shown.token, shown.logprob) and set(shown.top.items()) <= {chosen, *top}


def read_served(path: Path) -> list[Served]:
    """The choices of a saved response of `qdiff serve`. Any other file has none."""
    chunks = _chunks(path)
    stamps = [chunk["qdiff"] for chunk in chunks if isinstance(chunk, dict) and "qdiff" in chunk]
    if not stamps:
        return []
    try:
        stamp = stamps[-1]
        if not stamp.get("receipts"):
            raise QdiffError(f'{path} holds no receipt. Ask again with "receipt": true.')
        receipts, shown = [_receipt(each, path) for each in stamp["receipts"]], shown_in(chunks)
        if {index for index, _ in shown} != set(range(len(receipts))):
            raise ValueError
        return [
            Served(receipt, [each for at, each in shown if at == index], _agrees(stamp, index))
            for index, receipt in enumerate(receipts)
        ]
    except MISSHAPEN:
        raise QdiffError(
            f"{path} is not in the form of a response with receipts. Save it as the server sent it."
        ) from None


def _chunks(path: Path) -> list[Any]:
    """One JSON value, or those of server-sent events. Any other file has none."""
    try:
        with path.open("rb") as stream:
            start = stream.read(64).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \r\n\t")
        if not start.startswith((b'{"', b"{\n", b"{\r", b"{ ", b"data:", b"event:", b":")):
            return []
        text = read_text(path)
        if start.startswith(b"{"):
            return [json.loads(text)]
        lines = [line[5:].strip() for line in text.split("\n") if line.startswith("data:")]
        return [json.loads(line) for line in lines if line != "[DONE]"]
    except (OSError, ValueError, RecursionError, QdiffError):
        return []


def _receipt(held: Json, path: Path) -> Receipt:
    if held["version"] != VERSION:
        raise UnknownVersion(
            f"{path} has a receipt of the unknown version {held['version']!r:.20}, and this qdiff "
            f"reads version {VERSION}. Upgrade qdiff."
        )
    if not held["step_hashes"] or not all(isinstance(held[name], str) for name in NOTES):
        raise ValueError
    run = run_of(
        held["prompt"],
        held["generated"],
        sampling=Sampling(**held["sampling"]),
        step_hashes=tuple(map(bytes.fromhex, held["step_hashes"])),
        path=path,
        **{name: held[name] for name in NOTES},
    )
    return Receipt(run, held["prompt_text"], Reading(**held["reading"]))


def _agrees(stamp: Json, index: int) -> bool:
    held, first = stamp["receipts"][index], stamp["receipts"][0]
    return (
        stamp["digests"][index] == held["digest"]
        and stamp["model_sha256"] == held["model_sha256"] == first["model_sha256"]
        and stamp["numerics"] == held["setup"].partition("@")[0]
        and stamp["seed"] == first["sampling"]["seed"]
    )
