"""Records a server: llama-server, Ollama, or any other with the OpenAI API."""

import http.client
import json
import os
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qdiff.capture.fields import STANDARD, chat_fields, greedy_fields
from qdiff.capture.local import MAX_TOKENS
from qdiff.engine.model import GREEDY
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.runs.reading import check_run
from qdiff.runs.recording import PromptLike, as_prompt
from qdiff.runs.replies import Json, error_message, parse_chunks, read_reply
from qdiff.runs.responses import ResponseReader
from qdiff.runs.run import Run
from qdiff.sources import open_model
from qdiff.text.chat import Message
from qdiff.text.intended import IntendedPrompt
from qdiff.text.prompt import Prompt

TOP = 20  # The most that Ollama and the OpenAI API give.
GREETING_SECONDS, ANSWER_SECONDS = 10, 1800


class Refused(QdiffError):
    """The server answered, but not with what was asked."""


class Server:
    """A running server of `model`. `name` is what the server calls it, if it has several."""

    def __init__(
        self,
        model: str | os.PathLike[str] | ModelFile,
        url: str,
        *,
        name: str | None = None,
        api_key: str | None = None,
    ) -> None:
        self.url, self._api_key = _base(url), api_key
        self.file = open_model(model)
        self._reader = ResponseReader(self.file)
        match self._probe("/props"), self._probe("/api/version"):
            case {"default_generation_settings": _} as props, _ if "qdiff" not in props:
                self.kind, version = "llama-server", props.get("build_info", "")
            case _, {"version": version}:
                self.kind = "Ollama"
            case _:
                self.kind, version = "OpenAI-compatible server", ""
        self.name = name or self._only_model()
        self.description = f"{self.kind} {version}".rstrip()

    def run(
        self,
        prompt: PromptLike | None = None,
        max_tokens: int = MAX_TOKENS,
        *,
        messages: Sequence[Message] = (),
        tools: Sequence[Json] = (),
        variables: Json | None = None,
        top: int = TOP,
        keep_penalties: bool = False,
    ) -> Run:
        """Generate greedily, and keep the `top` log-probabilities of each step.

        A text, `messages`, `tools` and the template's `variables` go through the server's own
        template; a `Prompt` or ids go as they are. Every sampler is turned off, and so are the
        penalties on repeats unless `keep_penalties`.
        """
        if isinstance(prompt, Run) or (messages and not isinstance(prompt, str | None)):
            raise QdiffError("a server takes messages, a text or ids. It cannot follow a run.")
        if min(max_tokens, top) < 1:
            raise QdiffError("ask a server for at least one token, and one log-probability.")
        tokenizer, chat = self._reader.tokenizer, {}
        if isinstance(prompt, str | None):
            parts = {"messages": messages, "tools": tools, "variables": variables}
            meant = IntendedPrompt.build(self.file, tokenizer, text=prompt, **parts)
            if meant.prompt.templated:
                turns = [*messages, *([{"role": "user", "content": prompt}] if prompt else [])]
                chat = chat_fields(self.kind, turns, tools, variables or {})
        else:
            meant = IntendedPrompt(as_prompt(prompt, self.file, tokenizer))

        sampler = greedy_fields(self.kind, keep_penalties)
        ask = {"llama-server": self._llama_server, "Ollama": self._ollama}.get(
            self.kind, self._openai
        )
        try:
            run = ask(meant, chat, max_tokens, top, sampler)
        except (KeyError, TypeError):
            raise QdiffError(f"{self.url} does not answer as {self.kind} does. Check it.") from None
        if cut := run.truncation:
            raise QdiffError(f"{cut.words[0].lower()}{cut.words[1:]} {cut.cure}")
        run = replace(run, engine=self.description, sampling=GREEDY)
        check_run(run, self.file)
        return run

    def _llama_server(
        self,
        meant: IntendedPrompt,
        chat: Json,
        count: int,
        top: int,
        sampler: dict[str, object],
    ) -> Run:
        prompt, ids = meant.prompt, list(meant.prompt.ids)
        text, add_special = self._without_bos(prompt)
        if chat:
            text, add_special = self._post("/apply-template", **chat)["prompt"], True
            prompt = self._reader.whole_prompt(text)
        if text:
            ids = self._post("/tokenize", content=text, add_special=add_special)["tokens"]
        # With a cached prefix, the batches would depend on what the server was asked before.
        settings = {"n_predict": count, "n_probs": top, "cache_prompt": False, **sampler}
        reply = read_reply([self._post("/completion", prompt=ids, return_tokens=True, **settings)])
        reply.prompt_ids, reply.prompt_text = ids, prompt.text or None
        return self._reader.run(reply, None)

    def _ollama(
        self,
        meant: IntendedPrompt,
        chat: Json,
        count: int,
        top: int,
        sampler: dict[str, object],
    ) -> Run:
        if not meant.prompt.text:
            raise QdiffError("Ollama takes no token ids. Give the prompt as text.")
        text = self._without_bos(meant.prompt)[0]
        if chat:
            one_token = {"stream": False, "options": {"num_predict": 1}}
            shown = self._post("/api/chat", _debug_render_only=True, **chat, **one_token)
            text = shown.get("_debug_info", {}).get("rendered_template") or text
        settings = {"raw": True, "stream": False, "logprobs": True, "top_logprobs": top}
        options = {"num_predict": count, **sampler}
        reply = read_reply([self._post("/api/generate", prompt=text, options=options, **settings)])
        return self._reader.run(reply, self._reader.whole_prompt(text))

    def _openai(
        self,
        meant: IntendedPrompt,
        chat: Json,
        count: int,
        top: int,
        sampler: dict[str, object],
    ) -> Run:
        if chat:
            path, body = (
                "chat/completions",
                {**chat, "logprobs": True, "top_logprobs": top},
            )
        else:
            prompt = self._without_bos(meant.prompt)[0] or meant.prompt.ids
            path, body = "completions", {"prompt": prompt, "logprobs": top}
        try:
            answer = self._post(f"/v1/{path}", max_tokens=count, **body, **sampler)
        except Refused:  # A strict server takes none of the fields that others have added.
            standard = {name: value for name, value in sampler.items() if name in STANDARD}
            answer = self._post(f"/v1/{path}", max_tokens=count, **body, **standard)
        return self._reader.run(read_reply([answer]), meant)

    def _without_bos(self, prompt: Prompt) -> tuple[str, bool]:
        """The text without the BOS that a server adds itself, and whether it had one."""
        tokenizer = self._reader.tokenizer
        if not tokenizer.adds_bos or prompt.ids[0] != tokenizer.bos:
            return prompt.text, False
        return prompt.text.removeprefix(tokenizer.named_tokens["bos_token"]), True

    def _only_model(self) -> str:
        match self._request("/v1/models", None):
            case {"data": [{"id": str(name)}]}:
                return name
            case {"data": [_, _, *_] as models} if all(isinstance(x, dict) for x in models):
                names = ", ".join(str(model.get("id")) for model in models[:8])
                raise QdiffError(f"{self.url} has several models. Choose with --name: {names}.")
        raise QdiffError(f"{self.url} lists no model. Load one, or give its --name.")

    def _probe(self, path: str) -> Any:
        try:
            return self._request(path, None)
        except Refused:
            return None

    def _post(self, path: str, **body: object) -> Any:
        return self._request(path, json.dumps({"model": self.name, **body}).encode())

    def _request(self, path: str, body: bytes | None) -> Any:
        request = urllib.request.Request(
            self.url + path, body, {"Content-Type": "application/json"}
        )
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        is_local = urllib.parse.urlsplit(self.url).hostname in ("localhost", "127.0.0.1", "::1")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))
        try:
            try:
                response = opener.open(
                    request, timeout=ANSWER_SECONDS if body else GREETING_SECONDS
                )
            except urllib.error.HTTPError as error:
                response = error
            with response:
                text = response.read().decode(errors="replace")
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise QdiffError(f"cannot reach {self.url}: {reason}. Check --url.") from None
        try:
            (answer,) = parse_chunks(text)
        except (ValueError, RecursionError):
            answer = None
        if response.status == 200 and isinstance(answer, dict):
            return answer
        cure = "Give --api-key" if response.status in (401, 403) else "Check --url and --name"
        raise Refused(
            f"{self.url}{path} answered {response.status}: "
            f"{error_message(answer) or text.strip():.200}. {cure}."
        )


def _base(url: str) -> str:
    """The server's root. People paste an endpoint, or leave out the scheme."""
    try:
        parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            path = parts.path.rstrip("/")
            for end in ("/completion", "/completions", "/generate", "/chat", "/v1", "/api"):
                path = path.removesuffix(end)
            return f"{parts.scheme}://{parts.netloc}{path}"
    except ValueError:
        pass
    raise QdiffError(f"{url!r} is not an HTTP address. Give one such as http://localhost:8080.")
