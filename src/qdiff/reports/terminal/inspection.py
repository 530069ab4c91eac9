"""The reports of `qdiff inspect` and `qdiff devices`."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from qdiff.engine.devices import Device
from qdiff.inspection.contents import PREFILL_TOKENS, Inspection, PromptInfo, RoundingInfo
from qdiff.reports.terminal import layout
from qdiff.reports.terminal.layout import (
    BAD,
    GOOD,
    NOTABLE,
    QUIET,
    Cell,
    paragraph,
    section,
    styled,
)
from qdiff.wording import counted, one_line, quoted, size

FORMS = {
    "exact": "packed, under exact",
    "f32": "packed",
    "f32+deq16": "+deq16: float16",
    "f32+deq": "+deq: float32",
}


def report(file: Inspection, every_tensor: bool = False) -> Iterator[RenderableType]:
    yield layout.facts(_facts(file))
    if not file.tensors:
        return
    formats = [
        [
            one.format,
            f"{one.tensors:,}",
            f"{one.weights:,}",
            f"{8 * one.bytes / max(one.weights, 1):.2f}",
            size(one.bytes),
        ]
        for one in file.formats
    ]
    yield section("Formats", layout.table(["", "tensors", "weights", "bits each", "size"], formats))
    yield section("Tensors", _every_tensor(file) if every_tensor else _tensors_by_role(file))
    head = ["", "weights", "rounds in decode", f"in a prefill of {PREFILL_TOKENS}", "cache"]
    yield section("Roundings", layout.table(head, _roundings(file.roundings), "lllll"))
    memory = [
        [
            FORMS[one.setup],
            size(one.weight_bytes),
            size(one.cache_bytes) if one.cache_bytes else "-",
        ]
        for one in file.memory
    ]
    cache = f"cache for {file.cache_tokens:,} tokens" if file.cache_tokens else "cache"
    yield section("Memory", layout.table(["", "weights", cache], memory))


def _facts(file: Inspection) -> Iterator[tuple[str, Cell]]:
    shards = f" in {file.shards} shards" if file.shards > 1 else ""
    yield "file", styled(f"{file.path}, {size(file.bytes)}{shards}")
    weights = counted(sum(one.weights for one in file.formats), "weight")
    yield "model", styled(", ".join(filter(None, (file.name, file.family, weights))))
    if shape := file.shape:
        heads = f"{shape.heads} heads of {shape.head_size} ({shape.kv_heads} for keys and values)"
        yield "shape", f"{counted(shape.layers, 'layer')} of width {shape.width:,}, {heads}"
        if shape.recurrent_layers:
            yield "hybrid", f"{shape.recurrent_layers} layers keep a state in place of a KV cache"
        if shape.experts:
            yield "mixture", f"{shape.experts_used} of {shape.experts} experts for each token"
        rope = f"rotation base {shape.rope_base:,.0f}" if shape.rope_base else "no RoPE"
        yield "context", f"{shape.context:,} tokens, {rope}, norm epsilon {shape.epsilon:.3g}"
    kind = {"gpt2": "byte-level BPE", "llama": "SentencePiece"}.get(file.tokenizer or "")
    words = [
        (kind or file.tokenizer or "none")
        + (f" ({file.pretokenizer})" if file.pretokenizer else ""),
        counted(shape.vocabulary, "token") if shape else None,
        "a chat template" if file.chat_template else "no chat template",
    ]
    yield "tokenizer", styled(", ".join(filter(None, words)))
    if file.problem:
        yield "cannot run", styled(file.problem, NOTABLE)
    yield from (("note", styled(note)) for note in file.notes)


def _every_tensor(file: Inspection) -> RenderableType:
    rows: Iterator[list[Cell]] = (
        [styled(one.name), _shape(one.shape), one.format, size(one.bytes)] for one in file.tensors
    )
    return layout.table(["", "shape", "format", "size"], rows, "lllr")


def _tensors_by_role(file: Inspection) -> RenderableType:
    roles: dict[tuple[str, str], Counter[str]] = {}
    for one in file.tensors:
        role = re.sub(r"^blk\.\d+\.", "blk.*.", one.name).removesuffix(".weight")
        roles.setdefault((role, _shape(one.shape)), Counter())[one.format] += 1
    rows: Iterator[list[Cell]] = (
        [styled(role), shape, ", ".join(f"{n} {format}" for format, n in formats.most_common())]
        for (role, shape), formats in roles.items()
    )
    return layout.table(["", "shape", "formats"], rows, "lll")


def _shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def _roundings(roundings: Sequence[RoundingInfo]) -> Iterator[list[Cell]]:
    rows = Counter(one.numerics for one in roundings)
    for index, one in enumerate(roundings):
        first = not index or one.numerics != roundings[index - 1].numerics
        yield [
            one.numerics if first else "",
            " ".join(one.formats) if rows[one.numerics] > 1 else "all",
            one.decode,
            styled("the same", QUIET) if one.prefill == one.decode else one.prefill,
            one.cache if first else "",
        ]


def prompt_report(prompt: PromptInfo) -> Iterator[RenderableType]:
    yield section("Prompt", paragraph(one_line(prompt.text).replace("\\n", "\\n\n").rstrip("\n")))
    rows = (
        [str(position), str(token), quoted(piece)]
        for position, (token, piece) in enumerate(zip(prompt.tokens, prompt.pieces, strict=True))
    )
    title = counted(len(prompt.tokens), "token")
    yield section(title, layout.table(["position", "id", "piece"], rows, "rrl"))
    yield section("For --tokens", paragraph(", ".join(map(str, prompt.tokens))))


def devices_report(devices: Sequence[Device], threads: int) -> Iterator[RenderableType]:
    rows: list[list[Cell]] = []
    for one in devices:
        details = one.isa, one.driver, "software" * one.software
        probe = styled(*{True: ("passes", GOOD), False: ("fails", BAD), None: ("-", "")}[one.exact])
        name = styled(one.name) if one.name else styled("none", QUIET)
        rows.append([one.device, name, ", ".join(filter(None, details)), probe])
    yield layout.table(["device", "name", "", "exact"], rows, "llll")
    advice = (
        f"{counted(threads, 'thread')} unless -t says otherwise. QDIFF_ISA picks the instructions."
    )
    problems = [(one.device, styled(one.problem)) for one in devices if one.problem]
    yield layout.facts([("cpu", advice), *problems])
