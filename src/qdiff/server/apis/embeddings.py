"""OpenAI's /v1/embeddings."""

import base64
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from qdiff.arrays import Floats
from qdiff.engine.scoring import embed_steps
from qdiff.engine.session import Session
from qdiff.numerics.digest import run_digest, step_hash
from qdiff.server import limits
from qdiff.server.asking import read_prompts
from qdiff.server.errors import Json, Refusal
from qdiff.server.fields import Fields
from qdiff.server.service import Service
from qdiff.server.worker import Pass, Task, Worker


class Embeddings(Task):
    def __init__(self, service: Service, fields: Fields) -> None:
        super().__init__()
        if (pooling := service.pooling) is None:
            raise Refusal(
                f"{service.name} names no pooling, so it is no model for embeddings. "
                "Serve one that is, or choose with --pooling."
            )
        self._service, self._pooling, self._ignored = service, pooling, fields.ignored
        self._format = fields.one_of("encoding_format", ("float", "base64"), "float")
        width = service.model.runner.graph().named["output_norm"].width
        if fields.get("dimensions", int) not in (None, width):
            raise fields.wrong("dimensions", f"can only be {width}", "unsupported_parameter")
        prompts = read_prompts(service, fields, "input", limits.INPUTS)
        fields.finish()

        given, eos = fields.values["input"], service.tokenizer.eos
        self._inputs: list[list[int]] = []
        for one, prompt in zip(
            given if isinstance(given, list) else [given], prompts, strict=False
        ):
            if isinstance(one, str) and eos is not None and service.tokenizer.adds_eos:
                prompt = replace(prompt, ids=prompt.ids + (eos,) * (prompt.ids[-1] != eos))
                service.require_room(prompt, "input")
            self._inputs.append(list(prompt.ids))
        self._vectors: list[Floats] = []

    def start(self, worker: Worker) -> None:
        self.passes += (Pass(len(ids), partial(self._embed, worker, ids)) for ids in self._inputs)

    def _embed(self, worker: Worker, ids: list[int], session: Session) -> Iterator[None]:
        for vector in embed_steps(session, ids, self._pooling):
            if vector is not None:
                self._vectors.append(vector)
                worker.announce(self)
            yield

    def take(self) -> list[Json]:
        return []

    @property
    def is_done(self) -> bool:
        return len(self._vectors) == len(self._inputs)

    def counts(self) -> tuple[int, int, int]:
        return sum(map(len, self._inputs)), 0, 0

    def whole(self) -> Json:
        pairs = zip(self._inputs, self._vectors, strict=True)
        digests = [run_digest(ids, [], [step_hash(vector)]) for ids, vector in pairs]
        return {
            "object": "list",
            "model": self._service.name,
            "data": [
                {"object": "embedding", "index": index, "embedding": self._written(vector)}
                for index, vector in enumerate(self._vectors)
            ],
            "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), self.counts()[0]),
            "qdiff": self._service.stamp(None, digests, self._ignored),
        }

    def _written(self, vector: Floats) -> str | list[float]:
        if self._format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
