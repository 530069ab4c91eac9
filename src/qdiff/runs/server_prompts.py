"""Which prompt a server read. Most responses give only its length."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass

from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.runs.replies import Reply
from qdiff.runs.run import Truncation
from qdiff.text import chat
from qdiff.text.intended import IntendedPrompt
from qdiff.text.prompt import chat_template
from qdiff.text.readings import other_readings
from qdiff.text.tokenizer import Tokenizer

LEAST_CONTEXT = 32  # A smaller count is that of another prompt, and not of a cut one.
CONTEXT_STEP = 64  # People choose multiples of this, and a server reads that many or one fewer.
TIME_ZONES = (-12, 0, 14)  # Hours from UTC: the first, and the last, on the globe.
CONTEXT_CURES = {
    "Ollama": 'Send "options": {{"num_ctx": {0}}}, or start Ollama with OLLAMA_CONTEXT_LENGTH={0}.',
    "LM Studio": "Load the model with `lms load --context-length {0}`.",
    None: (
        "Give the server a context of {0}: num_ctx in Ollama, -c in llama-server, "
        "--max-model-len in vLLM (and send no truncate_prompt_tokens)."
    ),
}


@dataclass(frozen=True)
class PromptRead:
    ids: list[int]
    text: str | None  # All that the server was to tokenize, if that is known.
    remarks: tuple[str, ...] = ()
    truncation: Truncation | None = None


def prompts_read(
    reply: Reply, meant: IntendedPrompt | None, file: ModelFile, tokenizer: Tokenizer
) -> list[PromptRead]:
    """The likeliest first. There are several only where a date or a joint is in doubt."""
    if reply.prompt_ids:
        is_cut = meant is not None and _lost_words(len(reply.prompt_ids), meant, tokenizer)
        cut = _truncation(reply, len(reply.prompt_ids), meant) if meant and is_cut else None
        dated = meant.dated_as(tokenizer.decode(reply.prompt_ids)) if meant else None
        text = dated.prompt.text if dated and dated is not meant else reply.prompt_text
        return [PromptRead(reply.prompt_ids, text, truncation=cut)]
    if told := reply.prompt_text or _from_context(reply, tokenizer):
        meant = IntendedPrompt.of_text(told, file, tokenizer)
    if meant is None:
        raise QdiffError("the response does not say what the prompt was. Give it with -p.")

    count = reply.prompt_count
    options = [dated for one in meant.joinings() for dated in _on_each_day(reply, one, file)]
    fits = [
        PromptRead(list(one.prompt.ids), one.prompt.text or None, remarks)
        for one, remarks in options
        if count in (None, len(one.prompt.ids))
    ]
    if fits or count is None:
        return fits
    meant, remarks = options[0]
    for remark, ids in other_readings(file, tokenizer, meant):
        if len(ids) == count:
            return [PromptRead(ids, meant.prompt.text if remark.is_bug else None, remarks)]
    is_round = (count + 1) % CONTEXT_STEP < 2 and count < len(meant.prompt.ids)
    if is_round or _lost_words(count, meant, tokenizer):
        cut = _truncation(reply, count, meant)
        return [PromptRead(list(meant.prompt.ids), meant.prompt.text or None, remarks, cut)]
    raise QdiffError(
        f"the server read {count} tokens, and the prompt has {len(meant.prompt.ids)}: its "
        "template, tokenizer or context differs. Give the whole request with --messages, or the "
        "very text that it read with --raw."
    )


def _on_each_day(
    reply: Reply, meant: IntendedPrompt, file: ModelFile
) -> Iterator[tuple[IntendedPrompt, tuple[str, ...]]]:
    if not meant.needs_date:
        yield meant, ()
        return
    days = []
    if when := reply.created:
        zones = (datetime.timezone(datetime.timedelta(hours=hours)) for hours in TIME_ZONES)
        days = [when.date(), *(when.astimezone(zone).date() for zone in zones)]
    # A template that reads no clock keeps a day of its own, unless llama-server gives it one.
    template = meant.template or chat_template(file)
    is_told = "strftime_now" in template or reply.server == "llama-server"
    for day in dict.fromkeys([*days, chat.DATE] if is_told else [chat.DATE, *days]):
        source = "from the response's time" if day in days else "as on a server with no clock"
        remark = f"The template prints the date, taken as {day} {source}. Set it with --date."
        yield meant.rebuilt(date=day), (remark,)


def _lost_words(count: int, meant: IntendedPrompt, tokenizer: Tokenizer) -> bool:
    """Whether the server read fewer tokens than the messages have under any template."""
    if meant.words:
        least = sum(len(tokenizer.encode(words)) - 1 for words in meant.words)
    else:
        least = len(meant.prompt.ids) - LEAST_CONTEXT
    return LEAST_CONTEXT <= count < least


def _truncation(reply: Reply, count: int, meant: IntendedPrompt) -> Truncation:
    length = len(meant.prompt.ids)
    enough = 1 << (length + (reply.output_count or 0)).bit_length()
    return Truncation(
        f"The server read only {count:,} of the prompt's {length:,} tokens. It cut the prompt to "
        "fit its context, so the output answers another question.",
        CONTEXT_CURES.get(reply.server, CONTEXT_CURES[None]).format(enough),
    )


def _from_context(reply: Reply, tokenizer: Tokenizer) -> str | None:
    """Ollama's `context` spells the prompt, and then the output with any reasoning in it."""
    told = tokenizer.decode(reply.context or ())
    if not reply.context or reply.reasoning or reply.calls or not told.endswith(reply.text):
        return None
    text = told.removesuffix(reply.text)
    if tokenizer.decode(tokenizer.encode("a")) == "a":
        return text
    # SentencePiece adds a space at the start, and after each special token.
    for token in set(reply.context):
        if not tokenizer.token_bytes(token, special=False):
            text = text.replace(tokenizer.piece(token) + " ", tokenizer.piece(token))
    return text.removeprefix(" ")
