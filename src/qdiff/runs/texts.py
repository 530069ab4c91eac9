"""From an output as people have it to the text that the model wrote."""

import json
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from qdiff.errors import QdiffError
from qdiff.runs.replies import Reply
from qdiff.runs.run import Run
from qdiff.text.intended import IntendedPrompt
from qdiff.text.prompt import read_text
from qdiff.text.replies.formats import ReasoningFormat, reply_format
from qdiff.text.tokenizer import Tokenizer

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# The last line before the text: of candle's examples, and of mlx_lm.generate.
_HEADER = re.compile(r"^model built\n|\A(?:[^\n]*\n){0,3}?={10}\n(?=.*^={10}$)", re.M | re.S)
# The first words after it: of llama.cpp's programs, candle, mlx_lm and `ollama run --verbose`.
_FOOTER = re.compile(
    r" \[end of text\]|^(?:\w+_perf_\w+|llama_print_timings):|^\[ Prompt: |^> EOF by user"
    r"|^ *\d+ (?:prompt tokens processed:|tokens generated)|^={10}\nPrompt: |^total duration: ",
    re.M,
)
# A limit on tokens can fall inside a character: its first bytes, or what a terminal made of them.
_CUT_CHARACTER = re.compile("([\udcc2-\udcf4][\udc80-\udcbf]{0,2}|(?<!\ufffd)\ufffd)\\s*$")
_THINK = ReasoningFormat("<think>", "</think>")
_HARMONY = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
_LINE_ENDS = r"((?:\\n|\n)*)"
ASK_FOR_TOKENS = "Ask for logprobs, in a response that is not streamed."


def printed_run(path: str | os.PathLike[str], meant: IntendedPrompt, tokenizer: Tokenizer) -> Run:
    """A run of what a program printed, which may have the prompt before it and timings after."""
    name, printed = str(path), read_text(path, errors="surrogateescape")
    text, left_out = _COLOURS.sub("", printed), []
    if header := _HEADER.search(text):
        text = text[header.end() :]
        left_out.append("the program's first lines")
    if start := _after_prompt(text, meant, tokenizer, is_log=bool(header)):
        text = text[start:]
        left_out.append("the prompt")
    if footer := _FOOTER.search(text):
        text = text[: footer.start()]
        left_out.append("the program's last lines")
    if cut := _CUT_CHARACTER.search(text):
        text = text[: cut.start()]
        left_out.append("the part of a character at its end")
    if re.search("[\udc80-\udcff]", text):
        raise QdiffError(f"{name} is not UTF-8 text. Save it as UTF-8.")
    if not text.strip():
        raise QdiffError(f"{name} has no text after the prompt. Save what the engine wrote.")
    remarks = [f"{name} is read without {' or '.join(left_out)}."] if left_out else []
    if "\xa0" in text or not unicodedata.is_normalized("NFC", text):
        remarks.append(
            f"{name} has no-break spaces or separate accents. If it was copied from a page, they "
            "may not be the model's: save the engine's output with `>`."
        )
    return Run(
        np.array(meant.prompt.ids),
        prompt_length=len(meant.prompt.ids),
        text=text.rstrip(),
        remarks=tuple(remarks),
    )


def _after_prompt(text: str, meant: IntendedPrompt, tokenizer: Tokenizer, is_log: bool) -> int:
    """Where the program's echo of the prompt ends, or 0. An answer may quote its question."""
    prompt, message = meant.prompt, (meant.message or "").strip()
    for special in True, False:
        echo = tokenizer.decode(prompt.ids, special=special).lstrip()
        at = text.find(echo) if echo else -1
        if at >= 0 and (prompt.templated or not text[:at].strip()):
            return at + len(echo)
    if message and is_log and text.startswith(message):
        return len(message)
    typed = re.search(rf"^> {re.escape(message)}\n+", text, re.M) if message else None
    return typed.end() if typed else 0


def written_text(
    reply: Reply, prompt: str, template: str, tokenizer: Tokenizer
) -> tuple[str, str | None]:
    """The text with its reasoning and calls put back, and a remark if a part must be left out.

    Servers drop the markers between the parts, and the spaces around those. A whole text is used
    only if it comes to as many tokens as the server counted.
    """
    form = reply_format(template)
    if not (reply.reasoning or reply.calls or form.reasoning):
        return reply.text, None
    is_harmony = form.calls is not None and form.calls.channels
    opens, closes = _HARMONY if is_harmony else _spaced(form.reasoning or _THINK, template)
    start = ("" if prompt.rstrip().endswith(opens.strip()) else opens) + reply.reasoning
    if reply.reasoning and not (reply.text or reply.calls):
        return start, None

    counts = (reply.output_count or -1) - np.arange(1 if reply.cut_off else 2)  # The end token.
    for answer in _answers(reply, template):
        thought = (start.rstrip() if reply.reasoning else start) + closes + answer.lstrip()
        for whole in [thought] if reply.reasoning else [answer, thought]:
            if len(tokenizer.encode_fragment(whole)) in counts:
                return whole, None
    if reply.reasoning:
        return start, f"Only the reasoning is judged: the server rewrote the rest. {ASK_FOR_TOKENS}"
    if not reply.calls:
        return reply.text, None
    if not reply.text.strip():
        raise QdiffError(f"the response has only calls, which the server rewrote. {ASK_FOR_TOKENS}")
    return reply.text, f"The calls are not judged, since the server rewrote them. {ASK_FOR_TOKENS}"


def _spaced(marks: ReasoningFormat, template: str) -> tuple[str, str]:
    """The two markers, with the line ends that the template itself writes around them."""

    def longest(pattern: str) -> str:
        found = (match[0].replace("\\n", "\n") for match in re.finditer(pattern, template))
        return max(found, key=len, default="")

    opens = marks.opens + longest(rf"(?<={re.escape(marks.opens)})(?:\\n|\n)")
    closes = longest(rf"(?:\\n|\n)?{re.escape(marks.closes)}{_LINE_ENDS}") or marks.closes
    # Some templates of models that write `<think>` name only its end, or neither.
    is_named = marks.opens in template
    return (opens, closes) if is_named or marks != _THINK else ("<think>\n", "\n</think>\n\n")


def _answers(reply: Reply, template: str) -> Iterator[str]:
    """The text after the reasoning, if the calls in it can be written as the model writes them."""
    if not reply.calls:
        yield reply.text
    elif form := reply_format(template).calls:
        with suppress(ValueError, TypeError, AttributeError):  # A call may be cut off.
            calls = [c | {"arguments": json.loads(c["arguments"] or "{}")} for c in reply.calls]
            if written := form.write(calls):
                yield reply.text + written
