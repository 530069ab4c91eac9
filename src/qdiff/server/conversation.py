"""A chat as each of the three APIs means it, and from there its prompt and its grammar."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from qdiff.engine.choosing import Chooser
from qdiff.errors import QdiffError
from qdiff.numerics.sampling import Sampling
from qdiff.runs.served.reading import Reading
from qdiff.server.asking import Ask, read_ask, require_small
from qdiff.server.errors import Json, Refusal
from qdiff.server.fields import Fields
from qdiff.server.service import Service
from qdiff.text.messages import checked_tools
from qdiff.text.prompt import Prompt, build_prompt
from qdiff.text.replies import ReplyFormat, free_reply_grammar, reply_grammar

TOOL_CHOICES = ("auto", "none", "required")


@dataclass(frozen=True)
class Conversation:
    """Messages and tools are in the shape of OpenAI's chat API."""

    messages: Sequence[Json]
    tools: Sequence[Json]
    choice: str  # One of TOOL_CHOICES.
    named: str | None  # The one tool that must be called.
    parallel: bool
    schema: Json | None
    variables: Json = field(default_factory=dict)

    def prompt(self, service: Service, fields: Fields) -> Prompt:
        if not self.messages:
            raise Refusal("there is no message. Give at least one.")
        settings, last = service.settings, self.messages[-1]
        variables = {**settings.variables, **self.variables}
        variables |= fields.get("chat_template_kwargs", dict, default={})
        if (starts_turn := fields.get("add_generation_prompt", bool)) is not None:
            variables["add_generation_prompt"] = starts_turn
        # As in llama-server and Anthropic's API, an assistant's last words are continued.
        is_prefill = last["role"] == "assistant" and not last.get("tool_calls") and not starts_turn
        return build_prompt(
            service.model.file,
            service.tokenizer,
            messages=self.messages,
            tools=self.tools,
            date=settings.date,
            template=settings.template,
            variables=variables,
            parse_special=settings.parse_special,
            continue_final=fields.get("continue_final_message", bool, default=is_prefill),
        )

    def ask(self, service: Service, fields: Fields, max_tokens: int | None, **rest: Any) -> Ask:
        tools = checked_tools(self.tools)
        callable_ = [t for t in tools if self.choice != "none" and self.named in (None, t.name)]
        names = {tool.name for tool in callable_}
        is_forced = self.choice == "required"
        if is_forced and not callable_:
            raise fields.wrong("tool_choice", "asks for a tool that is not in tools. Add it there")
        schema = None if is_forced else self.schema
        if is_constrained := is_forced or schema is not None:
            require_small([schema, *(tool.parameters for tool in callable_)])

        param = "messages" if "messages" in fields else "input"
        # Templates drop the reasoning in an assistant's earlier turns.
        shown = (turn["content"] for turn in self.messages if turn["role"] != "assistant")
        service.require_short(sum(map(len, shown)), param)
        service.require_room(prompt := self.prompt(service, fields), param)
        parallel = self.parallel and not self.named
        reading = Reading(
            chat=True,
            template=service.settings.template,
            tools=[tool.declaration for tool in tools],
            most_calls=0 if self.choice == "none" else None if parallel else 1,
        )
        form, grammar = reading.form(service.model.file), ""
        if callable_ and not form.calls:
            reason = "cannot be used: qdiff does not know how this chat template writes a call"
            raise fields.wrong("tools", f"{reason}. Serve another with --chat-template-file")
        allowed = [given for given, t in zip(self.tools, tools, strict=True) if t.name in names]
        if is_constrained:
            grammar = reply_grammar(form, service.tokenizer, prompt.text, allowed, schema, parallel)
        elif form.calls and allowed:
            if not fields.get("grammar", str):
                grammar = _free_grammar(service, form, prompt, allowed)
            has_bare_calls = "" in (form.calls.opens, *form.calls.also_opens)
            if (has_bare_calls or not grammar) and any(tool.strict for tool in tools):
                fields.ignore("tools.strict")
        return read_ask(service, fields, [prompt], reading, grammar, max_tokens, **rest)


def _free_grammar(service: Service, form: ReplyFormat, prompt: Prompt, tools: list[Json]) -> str:
    """Nobody asked for this grammar, so tools that none can express are no error."""
    try:
        require_small(tools)
        grammar = free_reply_grammar(form, service.tokenizer, prompt.text, tools)
        Chooser(Sampling(grammar=grammar), service.tokenizer, service.model.vocabulary_size, 0)
    except (QdiffError, RecursionError):
        return ""
    return grammar


def read_tool_choice(fields: Fields) -> tuple[str, str | None]:
    """Of OpenAI's two APIs: one of TOOL_CHOICES, and a tool's name."""
    if not isinstance(fields.get("tool_choice", str, dict), dict):
        return fields.one_of("tool_choice", TOOL_CHOICES, "auto"), None
    choice = fields.inner("tool_choice")
    choice.one_of("type", ["function"])
    function = choice.inner("function") if "function" in choice else choice
    return "required", function.require("name", str)


def tool_call(identity: str, name: str, arguments: str | Json) -> Json:
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}
