"""Grammars for llguidance, which force a reply to be a tool call or JSON after its reasoning."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from qdiff.errors import QdiffError
from qdiff.text.messages import Schema, Tool, checked_tools
from qdiff.text.replies.formats import CallFormat, ReplyFormat
from qdiff.text.replies.harmony import HARMONY_TURN
from qdiff.text.replies.lark import Lark
from qdiff.text.replies.syntax import json_arguments
from qdiff.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import llguidance


def reply_grammar(
    form: ReplyFormat,
    tokenizer: Tokenizer,
    prompt: str,
    tools: Sequence[Mapping[str, Any]] | None = (),
    schema: Schema | None = None,
    parallel: bool = True,
) -> str:
    """In Lark: any reasoning, and then calls of `tools` or else JSON under `schema`."""
    checked, lark = checked_tools(tools), Lark(tokenizer)
    if checked and not form.calls:
        raise QdiffError(
            "qdiff does not know how this chat template's model writes a tool call. "
            "Leave out the tools, or give another template with --chat-template-file."
        )
    if not checked and schema is None:
        raise QdiffError("a call is required, but there is no tool. Give at least one.")
    try:
        answers = [] if schema is None else [lark.json(schema)]
        if form.calls and form.calls.channels:
            return lark.grammar(_harmony(lark, prompt, checked, answers))
        if form.calls and checked:
            answers.append(_calls(lark, form.calls, checked, parallel))
    except RecursionError:
        raise QdiffError("a schema is nested too deeply. Flatten it.") from None
    return lark.grammar(f"{_reasoning(lark, form, prompt)} {lark.either(answers)}")


def free_reply_grammar(
    form: ReplyFormat, tokenizer: Tokenizer, prompt: str, tools: Sequence[Mapping[str, Any]]
) -> str:
    """In Lark: any reply, in which what opens as a call is one. "" if no marker opens a call.

    Left alone, a small model often gets a call's last brace wrong.
    """
    calls, marks, lark = form.calls, form.reasoning, Lark(tokenizer)
    known = (calls.opens, *calls.also_opens) if calls else ()
    openings = [one for one in known if one and calls and one != calls.syntax.before]
    if not calls or not openings:
        return ""
    free = lark.avoiding([*openings, *([marks.opens] if marks else [])])
    opened = lark.either(lark.after(free, opening) for opening in openings)
    listed, spaces = _listed(lark, calls, checked_tools(tools), True), lark.terminal(r"/[ \n]/")
    block = f"{opened} {spaces}? {listed} {lark.text(calls.pad + calls.closes)}"
    if not marks:
        return lark.grammar(f"({block})* {free}")
    # Reasoning may speak of calls, and a reply may end before its reasoning does.
    thought, rest = lark.avoiding([marks.closes]), lark.rule()
    thinking = lark.rule(f"{thought} | {lark.after(thought, marks.closes)} {rest}")
    lark.rule(f"({block})* ({free} | {lark.after(free, marks.opens)} {thinking})", rest)
    return lark.grammar(thinking if prompt.rstrip().endswith(marks.opens) else rest)


def _reasoning(lark: Lark, form: ReplyFormat, prompt: str) -> str:
    if not (marks := form.reasoning):
        return ""
    spaces = lark.terminal(r"/\n{1,2}/") + "?"
    if prompt.rstrip().endswith(marks.closes):  # Reasoning is turned off.
        return spaces
    rest = f"{lark.until(marks.closes)} {spaces}"
    if prompt.rstrip().endswith(marks.opens):
        return rest
    return f"({spaces} {lark.text(marks.opens)} {rest})?"


def _calls(lark: Lark, form: CallFormat, tools: Sequence[Tool], parallel: bool) -> str:
    several = parallel and not form.single
    start, end = lark.text(form.opens + form.pad), lark.text(form.pad + form.closes)
    block = lark.rule(f"{start} {_listed(lark, form, tools, several)} {end}")
    more = f'("\\n"? {block})*' if several and not form.joins else ""
    return f'{block} {more} "\\n"?'


def _listed(lark: Lark, form: CallFormat, tools: Sequence[Tool], several: bool) -> str:
    """What stands between a block's two markers."""
    call = lark.rule(lark.either(form.syntax.grammar(lark, tool) for tool in tools))
    if not form.joins:
        return call
    before, between, after = map(lark.text, form.joins)
    return f"{before} {call} {f'({between} {call})*' if several else ''} {after}"


def _harmony(lark: Lark, prompt: str, tools: Sequence[Tool], answers: Sequence[str]) -> str:
    if not prompt.endswith(HARMONY_TURN):
        raise QdiffError("a grammar cannot continue a message of this model. End with the user's.")
    text = lark.text
    as_json = lark.either(
        text(kind + "<|message|>") for kind in ("", " json", " <|constrain|>json")
    )
    options = [f"{text('<|channel|>final')} {as_json} {answer}" for answer in answers]
    for tool in tools:
        # The model names the recipient after the channel, and its template before.
        to, channel = f" to=functions.{tool.name}", "<|channel|>commentary"
        header = lark.either([text(channel + to), text(to + channel)])
        options.append(f"{header} {as_json} {json_arguments(lark, tool)}")
    analysis = f"{text('<|channel|>analysis<|message|>')} {lark.until('<|end|>')}"
    return f"({analysis} {text(HARMONY_TURN)})? {lark.either(options)}"


def grammar_tokenizer(tokenizer: Tokenizer, vocabulary_size: int) -> "llguidance.LLTokenizer":
    """The tokenizer as llguidance takes it. Its masks have one bit for each of a model's logits."""
    import llguidance

    if not (stops := sorted(token for token in tokenizer.stop_ids if token < vocabulary_size)):
        raise QdiffError("the model has no token that ends a text, so it can follow no grammar.")
    wrapper = llguidance.TokenizerWrapper(_Tokens(tokenizer, vocabulary_size, stops[0]))
    return llguidance.LLTokenizer(wrapper, n_vocab=vocabulary_size, eos_token=stops)


class _Tokens:
    """The attributes that llguidance reads."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id, self.bos_token_id = eos, None
        self.tokens = [tokenizer.token_bytes(token) for token in range(min(size, len(tokenizer)))]
        self.special_token_ids = [t for t in tokenizer.control_ids | tokenizer.stop_ids if t < size]

    def __call__(self, text: str) -> list[int]:
        """llguidance spells out forced text with this, so it must add no space and no control."""
        return self._tokenizer.encode_fragment(text)
