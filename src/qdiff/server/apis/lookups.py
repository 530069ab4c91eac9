"""The routes that need no step of the model: its name, and its tokens.

Those for tokens are llama-server's. They take vLLM's names too, by which lm-eval finds a tokenizer.
"""

from collections.abc import Callable

from qdiff.runs.served.reading import piece_of
from qdiff.server.apis.chat import read_conversation
from qdiff.server.conversation import Conversation
from qdiff.server.errors import Json
from qdiff.server.fields import Fields
from qdiff.server.service import Service
from qdiff.text.prompt import chat_template


def model(service: Service) -> Json:
    """With the fields of both OpenAI's and Anthropic's API. Every replica gives the same."""
    served, sampling = service.model, service.settings.sampling.as_json()
    return {
        "id": service.name,
        "object": "model",
        "created": 0,
        "owned_by": "qdiff",
        "type": "model",
        "display_name": service.name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_model_len": served.context,
        "meta": {"n_ctx": served.context, "n_vocab": served.vocabulary_size},
        "qdiff": service.stamp(-1 if service.settings.draws_seed else sampling["seed"], [], [])
        | {"sampling": sampling},
    }


def models(service: Service) -> Json:
    ends = dict.fromkeys(("first_id", "last_id"), service.name)
    return {"object": "list", "data": [model(service)], "has_more": False, **ends}


def tokenizer_info(service: Service) -> Json:
    template = service.settings.template or chat_template(service.model.file)
    return {"eos_token": None, **service.tokenizer.named_tokens, "chat_template": template or None}


def props(service: Service) -> Json:
    """llama-server's, where clients learn the context and the template."""
    settings, named = service.settings, service.tokenizer.named_tokens
    params = settings.sampling.as_json() | {"n_predict": settings.max_tokens or -1}
    return {
        "default_generation_settings": {"n_ctx": service.model.context, "params": params},
        "total_slots": min(service.model.scheduler.slots, settings.queue),
        "model_alias": service.name,
        "model_path": service.model.file.path.name,
        "modalities": {"vision": False, "audio": False},
        "chat_template": tokenizer_info(service)["chat_template"] or "",
        **{name: named.get(name, "") for name in ("bos_token", "eos_token")},
        "build_info": service.notes["engine"],
        "qdiff": model(service)["qdiff"],
    }


def tokenize(service: Service, fields: Fields) -> Json:
    tokenizer, special = service.tokenizer, fields.get("parse_special", bool, default=True)
    ids = tokenizer.encode(
        fields.require(fields.first_of("content", "prompt"), str), special=special
    )
    if fields.get(fields.first_of("add_special", "add_special_tokens"), bool):
        if tokenizer.adds_bos and tokenizer.bos is not None:
            ids.insert(0, tokenizer.bos)
        if tokenizer.adds_eos and tokenizer.eos is not None:
            ids.append(tokenizer.eos)
    if not fields.get("with_pieces", bool):
        return {"tokens": ids}
    pieces = {token: _text_or_bytes(tokenizer.token_bytes(token)) for token in set(ids)}
    return {"tokens": [{"id": token, "piece": pieces[token]} for token in ids]}


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


def detokenize(service: Service, fields: Fields) -> Json:
    ids, size = fields.require("tokens", list), service.model.vocabulary_size
    if not all(type(token) is int and 0 <= token < size for token in ids):
        raise fields.wrong("tokens", f"must be ids from 0 to {size - 1}")
    pieces = {token: piece_of(token, service.tokenizer) for token in set(ids)}
    text = b"".join(map(pieces.__getitem__, ids)).decode(errors="replace")
    return {"content": text, "prompt": text}


def input_tokens(read: Callable[[Fields], Conversation], service: Service, fields: Fields) -> Json:
    ids = read(fields).prompt(service, fields).ids
    return {"object": "response.input_tokens", "input_tokens": len(ids)}


def apply_template(service: Service, fields: Fields) -> Json:
    """Without the BOS that /v1/completions, or /tokenize with `add_special`, puts back."""
    text, tokenizer = read_conversation(fields).prompt(service, fields).text, service.tokenizer
    bos = tokenizer.named_tokens["bos_token"] if tokenizer.adds_bos else ""
    return {"prompt": text.removeprefix(bos)}
