"""How each family marks its tool calls and its reasoning. A new format is one line here."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qdiff.text.replies.gemma import GemmaCall
from qdiff.text.replies.syntax import JsonCall, NamedJson, PythonCall, Syntax, TaggedCall


@dataclass(frozen=True)
class CallFormat:
    name: str
    signs: tuple[str, ...]  # A chat template that has all of these is of this format.
    opens: str
    syntax: Syntax  # of one call
    closes: str = ""
    pad: str = ""  # inside the two markers, and between one block and the next
    # If one block holds all the calls: what comes before, between and after them.
    joins: tuple[str, str, str] | None = None
    # Other openings that its models write. "" is a reply that is nothing but calls of known tools.
    also_opens: tuple[str, ...] = ()
    single: bool = False  # A reply has one call at most.
    short_ids: bool = False  # Its template insists on ids of nine letters and digits.
    tools_in_system: bool = False  # Its template takes the tools from the system message.
    channels: bool = False  # A reply is a series of messages with headers, as in Harmony.

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """The calls as the model would have written them, or "" if that is left to its template."""
        written = [self.syntax.write(call["name"], call["arguments"]) for call in calls]
        if not all(written):
            return ""
        if self.joins:
            written = [self.joins[0] + self.joins[1].join(written) + self.joins[2]]
        return self.pad.join(self.pad.join([self.opens, one, self.closes]) for one in written)


@dataclass(frozen=True)
class ReasoningFormat:
    opens: str
    closes: str
    # Control tokens that its models leave in an answer, where reasoning may also start again.
    strays: tuple[str, ...] = ()


@dataclass(frozen=True)
class ReplyFormat:
    calls: CallFormat | None
    reasoning: ReasoningFormat | None

    @property
    def markers(self) -> tuple[str, ...]:
        """The texts that a parser must see, even where they are control tokens."""
        found: list[str] = []
        if calls := self.calls:
            found += [calls.opens, calls.closes, *calls.also_opens, *calls.syntax.markers]
            found += HARMONY_MARKERS * calls.channels
        if self.reasoning:
            found += [self.reasoning.opens, self.reasoning.closes]
        return tuple(filter(None, found))


HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
_LIST = ("[", ", ", "]")
_XML = TaggedCall(
    before="<function=",
    after_name=">\n",
    key=("<parameter=", ">\n"),
    value=("", "\n</parameter>\n"),
    after="</function>",
)
_GLM = TaggedCall(key=("<arg_key>", "</arg_key>"), value=("<arg_value>", "</arg_value>"))
_CALLS_BEGIN, _CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"

# The first that fits is taken.
CALL_FORMATS = (
    CallFormat("harmony", ("<|channel|>analysis",), "", NamedJson(), single=True, channels=True),
    CallFormat("gemma4", ("<|tool_call>",), "<|tool_call>", GemmaCall(), "<tool_call|>"),
    CallFormat(
        "qwen3-coder", ("<tool_call>", "<function=", "<parameter="),
        "<tool_call>", _XML, "</tool_call>", pad="\n", also_opens=("<function=",),
    ),
    CallFormat(
        "seed", ("<seed:tool_call>",), "<seed:tool_call>",
        replace(_XML, key=("<parameter=", ">"), value=("", "</parameter>\n")),
        "</seed:tool_call>", pad="\n",
    ),
    CallFormat(
        "glm4.5", ("<tool_call>", "</arg_key>\n<arg_value>"), "<tool_call>",
        TaggedCall("", "\n", ("<arg_key>", "</arg_key>\n"), ("<arg_value>", "</arg_value>\n")),
        "</tool_call>",
    ),
    CallFormat("glm4.7", ("<tool_call>", "<arg_key>"), "<tool_call>", _GLM, "</tool_call>"),
    CallFormat(
        "lfm2", ("List of tools: ",),
        "<|tool_call_start|>", PythonCall(), "<|tool_call_end|>", joins=_LIST,
    ),
    CallFormat(
        "mistral", ("[TOOL_CALLS]", "[ARGS]"),
        "[TOOL_CALLS]", NamedJson(between="[ARGS]", before_id="[CALL_ID]"), short_ids=True,
    ),
    CallFormat(
        "mistral-nemo", ("[TOOL_CALLS]",),
        "[TOOL_CALLS]", JsonCall(with_id=True), joins=_LIST, short_ids=True,
    ),
    CallFormat(
        "granite3", ("<|start_of_role|>", "<|tool_call|>"),
        "<|tool_call|>", JsonCall(), joins=_LIST, also_opens=("<tool_call>", ""),
    ),
    CallFormat(
        "phi4", ("<|/tool|>",), "<|tool_call|>", JsonCall(), "<|/tool_call|>",
        joins=_LIST, also_opens=("",), tools_in_system=True,
    ),
    CallFormat("nemotron2", ("<TOOLCALL>",), "<TOOLCALL>", JsonCall(), "</TOOLCALL>", joins=_LIST),
    CallFormat(
        "deepseek-r1", (_CALLS_BEGIN, "```json"), _CALLS_BEGIN,
        NamedJson(f"{_BEGIN}function{_SEP}", "\n```json\n", f"\n```{_END}"),
        _CALLS_END, joins=("", "\n", ""),
    ),
    CallFormat(
        "deepseek3.1", (_CALLS_BEGIN,),
        _CALLS_BEGIN, NamedJson(_BEGIN, _SEP, _END), _CALLS_END, joins=("", "", ""),
    ),
    CallFormat(
        "hermes", ("<tool_call>", '"arguments'), "<tool_call>", JsonCall(), "</tool_call>", "\n"
    ),
    CallFormat(
        "llama3", ("<|start_header_id|>", '{"name": function name, "parameters"'),
        "", JsonCall("parameters"), also_opens=("<|python_tag|>",), single=True,
    ),
)  # fmt: skip

# A template that has either marker is of this format.
REASONING_FORMATS = (
    ReasoningFormat("<|channel>thought", "<channel|>", strays=("<|channel>", "<channel|>")),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("<think>", "</think>"),
)


@functools.lru_cache(maxsize=16)
def reply_format(template: str) -> ReplyFormat:
    """The format of the replies that a chat template asks for."""
    calls = (form for form in CALL_FORMATS if all(sign in template for sign in form.signs))
    reasoning = (f for f in REASONING_FORMATS if f.opens in template or f.closes in template)
    return ReplyFormat(next(calls, None), next(reasoning, None))
