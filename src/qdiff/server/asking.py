"""What all routes that generate have in common, read from a request into an `Ask`."""

import json
import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from llguidance.gbnf_to_lark import gbnf_to_lark

from qdiff.engine.session import checked_ids
from qdiff.numerics.sampling import MOST_BIAS, MOST_PENALTY, Sampling
from qdiff.runs.served.reading import Reading, piece_of
from qdiff.server import limits
from qdiff.server.errors import Json, Refusal
from qdiff.server.fields import Fields, depth
from qdiff.server.service import Service
from qdiff.text.prompt import Prompt, build_prompt

ANY = 2**63 - 1
DRAWN_SEED_BITS = 31  # Every client's numbers hold these.


@dataclass(frozen=True)
class Ask:
    prompts: Sequence[Prompt]
    sampling: Sampling
    max_tokens: int
    reading: Reading
    streams: bool
    receipt: bool
    n: int = 1
    top: int | None = None  # How many rivals come with each log-probability. None is for none.


def read_ask(
    service: Service,
    fields: Fields,
    prompts: Sequence[Prompt],
    reading: Reading,
    grammar: str,
    max_tokens: int | None,
    **rest: Any,
) -> Ask:
    if "grammar" in fields and fields.get("grammar", str):
        if grammar:
            raise fields.wrong("grammar", "cannot go with a schema or a forced call. Give one")
        grammar = _from_gbnf(fields)
    ask = Ask(
        prompts,
        _sampling(service, fields, grammar),
        service.model.context if max_tokens is None else min(max_tokens, service.model.context),
        replace(reading, stop=_stops(fields), ignore_eos=bool(fields.get("ignore_eos", bool))),
        bool(fields.get("stream", bool)),
        bool(fields.get("receipt", bool)),
        **rest,
    )
    if ask.receipt and not service.model.setup.is_exact:
        raise fields.wrong("receipt", f"needs exact, and this is {service.numerics}. Serve exact")
    if ask.receipt and not ask.max_tokens:
        raise fields.wrong("receipt", "needs a generated token. Raise max_tokens")
    if len(prompts) * ask.n > limits.CHOICES:
        raise fields.wrong("n", f"times the prompts is over {limits.CHOICES}. Send fewer at once")
    tokens = sum(ask.max_tokens + reading.echo * len(prompt.ids) for prompt in prompts)
    if ask.top is not None and tokens * ask.n * (ask.top + 1) > limits.LOGPROBS:
        reason = f"could come to over {limits.LOGPROBS:,} numbers. Lower them, or max_tokens"
        raise fields.wrong("logprobs", reason)
    return ask


def read_max_tokens(fields: Fields, default: int | None, *names: str, least: int = 1) -> int | None:
    """None is up to the context's end, which llama-server's clients write as -1."""
    name = fields.first_of(*names, "n_predict")
    return None if fields.get(name, int) == -1 else fields.number(name, int, least, ANY, default)


def read_prompts(service: Service, fields: Fields, name: str, most: int) -> list[Prompt]:
    """A text, ids, or an array of either. A text is the whole prompt, control tokens and all."""
    given = fields.require(name, str, list)
    batch = [given] if isinstance(given, str) or all(type(x) is int for x in given) else given
    if len(batch) > most:
        raise fields.wrong(name, f"has {len(batch)} items. Send at most {most} at once")
    model, prompts = service.model, []
    for one in batch:
        if not one and isinstance(one, str | list):
            raise fields.wrong(name, "is empty, or has an empty item. Give some text")
        if isinstance(one, str):
            service.require_short(len(one), name)
            prompts.append(build_prompt(model.file, model.tokenizer, text=one, raw=True))
        elif isinstance(one, list) and all(type(token) is int for token in one):
            ids = checked_ids(one, model.vocabulary_size, ANY)
            text = b"".join(piece_of(token, model.tokenizer) for token in ids[: model.context])
            prompts.append(Prompt(text.decode(errors="replace"), tuple(ids)))
        else:
            raise fields.wrong(name, "must be a string, token ids, or an array of either")
        service.require_room(prompts[-1], name)
    return prompts


def read_schema(fields: Fields, form: Fields) -> Json | None:
    """`form` is a `response_format`, or what another API calls that."""
    schema = fields.get("json_schema", dict)  # llama-server's
    kind = form.one_of("type", ("text", "json_object", "json_schema"), "text")
    if kind == "text":
        return schema
    holder = form.inner("json_schema") if "json_schema" in form else form
    holder.first_of("name", "strict")  # Every schema is held to strictly.
    if kind == "json_schema":
        return holder.require("schema", dict)
    return holder.get("schema", dict) or schema or {"type": "object"}


def require_small(schemas: Sequence[Any]) -> None:
    """For all that goes into one grammar."""
    if sum(len(json.dumps(schema)) for schema in schemas) > limits.SCHEMA_BYTES:
        raise Refusal(f"the schema or grammar is over {limits.SCHEMA_BYTES:,} bytes. Shorten it.")
    if max(map(depth, schemas), default=0) > limits.SCHEMA_DEPTH:
        raise Refusal(f"a schema is nested more than {limits.SCHEMA_DEPTH} deep. Flatten it.")


def _from_gbnf(fields: Fields) -> str:
    require_small([text := fields.get("grammar", str)])
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # It raises the base class.
        raise fields.wrong("grammar", f"is not GBNF: {error!s:.200}. Correct it") from None


def _sampling(service: Service, fields: Fields, grammar: str) -> Sampling:
    usual, settings = service.settings.sampling, service.settings
    seed = fields.number(
        "seed", int, -ANY - 1, 2**64 - 1, -1 if settings.draws_seed else usual.seed
    )
    repeats = fields.first_of("repeat_penalty", "repetition_penalty")
    within = float, -MOST_PENALTY, MOST_PENALTY
    return Sampling(
        fields.number("temperature", float, 0, 100, usual.temperature),
        max(0, fields.number("top_k", int, -1, ANY, usual.top_k)),
        fields.number("top_p", float, 0, 1, usual.top_p) or sys.float_info.min,
        fields.number("min_p", float, 0, 1, usual.min_p),
        secrets.randbits(DRAWN_SEED_BITS) if seed == -1 else seed % 2**64,
        fields.number(repeats, float, 1 / MOST_PENALTY, MOST_PENALTY, usual.repeat_penalty),
        fields.number("repeat_last_n", int, -1, ANY, usual.repeat_last_n),
        fields.number("presence_penalty", *within, usual.presence_penalty),
        fields.number("frequency_penalty", *within, usual.frequency_penalty),
        _bias(fields, service.model.vocabulary_size),
        grammar,
    )


def _bias(fields: Fields, vocabulary: int) -> tuple[tuple[int, float | bool], ...]:
    """OpenAI's object, or llama-server's array of pairs."""
    given, pairs = fields.get("logit_bias", dict, list, default=[]), []
    for pair in given.items() if isinstance(given, dict) else given:
        match pair:
            case str() | int() as token, int() | float() as gain if (
                str(token).isdecimal()
                and len(str(token)) < 10
                and int(token) < vocabulary
                and gain is not True
                and abs(gain) <= MOST_BIAS
            ):
                pairs.append((int(token), gain))
            case _:
                reason = (
                    f"must give ids under {vocabulary} a number within ±{MOST_BIAS:,}, or false"
                )
                raise fields.wrong("logit_bias", reason)
    return tuple(sorted(pairs))


def _stops(fields: Fields) -> tuple[str, ...]:
    name = fields.first_of("stop", "stop_sequences")
    stops = fields.get(name, str, list, default=[])
    stops = [stops] if isinstance(stops, str) else stops
    if len(stops) > limits.STOPS or not all(
        isinstance(stop, str) and len(stop) <= limits.STOP_LENGTH for stop in stops
    ):
        reason = f"must be at most {limits.STOPS} strings, of up to {limits.STOP_LENGTH} characters"
        raise fields.wrong(name, reason)
    return tuple(filter(None, stops))
