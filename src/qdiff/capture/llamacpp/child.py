"""The process that holds llama.cpp, which answers a failed assertion by aborting.

A request is a line of JSON: a method of `Host` and its arguments. A reply is a line of JSON,
then the float32 bytes of each array that it lists.
"""

import ctypes
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from qdiff.capture.llamacpp import layout
from qdiff.capture.llamacpp.library import open_library
from qdiff.capture.llamacpp.taps import TapReader
from qdiff.errors import QdiffError

Reply = dict[str, Any]


class EngineFailure(Exception):
    """llama.cpp said no, and gave its reason in its log."""


class Host:
    def load(self, library: str, model: str, settings: dict[str, Any]) -> Reply:
        self.llama = llama = open_library(Path(library))
        self.settings, self.context = settings, None
        self.fields = layout.context_fields(bytes(llama.llama_context_default_params()))
        devices = map(llama.ggml_backend_dev_get, range(llama.ggml_backend_dev_count()))
        named = {llama.ggml_backend_dev_name(device).decode(): device for device in devices}

        pointers = {}
        if "devices" in settings:
            if unknown := set(settings["devices"]) - set(named):
                raise QdiffError(
                    f"llama.cpp has no device {min(unknown)}, only {', '.join(named)}."
                )
            chosen = [named[name] for name in settings["devices"]]
            pointers["devices"] = (ctypes.c_void_p * (len(chosen) + 1))(*chosen)
        if "kv_overrides" in settings:
            packed = layout.pack_overrides(settings["kv_overrides"])
            pointers["kv_overrides"] = ctypes.create_string_buffer(packed)  # type: ignore[assignment]
        self.pointers = pointers  # The model keeps them.

        params = llama.llama_model_default_params()
        addresses = {name: ctypes.addressof(array) for name, array in pointers.items()}
        params.set(layout.model_fields(bytes(params)), settings | addresses)
        self.model = llama.llama_model_load_from_file(os.fsencode(model), params)
        if not self.model:
            raise EngineFailure("could not load the model")
        self.vocabulary = llama.llama_model_get_vocab(self.model)
        return {
            "version": llama.ggml_version().decode(),
            "devices": list(named),
            "features": re.findall(r"(\w+) = 1", llama.llama_print_system_info().decode()),
        }

    def tokenize(self, text: str, add_special: bool) -> Reply:
        data = text.encode()
        ids = (ctypes.c_int32 * (3 * len(data) + 8))()  # A space may become three byte tokens.
        count = self.llama.llama_tokenize(
            self.vocabulary, data, len(data), ids, len(ids), add_special, True
        )
        if count <= 0:
            raise EngineFailure("could not tokenize the prompt")
        return {"ids": ids[:count]}

    def begin(self, capacity: int, taps: bool) -> Reply:
        if self.context:
            self.llama.llama_free(self.context)
        self.reader = TapReader(self.llama)
        callback = ctypes.cast(self.reader.callback, ctypes.c_void_p).value if taps else 0
        params = self.llama.llama_context_default_params()
        params.set(self.fields, self.settings | {"n_ctx": capacity, "cb_eval": callback})
        self.context = self.llama.llama_init_from_model(self.model, params)
        if not self.context:
            raise EngineFailure("could not make a context")
        sizes = self.llama.llama_n_batch(self.context), self.llama.llama_n_ubatch(self.context)
        return {"sizes": sizes}

    def feed(self, ids: list[int], start: int, wanted: int) -> Reply:
        count = len(ids)
        batch = layout.Batch(
            n_tokens=count,
            token=(ctypes.c_int32 * count)(*ids),
            pos=(ctypes.c_int32 * count)(*range(start, start + count)),
            logits=(ctypes.c_int8 * count)(*[0] * (count - wanted), *[1] * wanted),
        )
        if status := self.llama.llama_decode(self.context, batch):
            raise EngineFailure(f"could not decode (status {status})")
        arrays = {name: x.reshape(count, -1) for name, x in self.reader.take().items()}
        size = self.llama.llama_vocab_n_tokens(self.vocabulary)
        arrays["logits"] = logits = np.empty((wanted, size), np.float32)
        for row, index in zip(logits, range(count - wanted, count), strict=True):
            ctypes.memmove(
                row.ctypes.data, self.llama.llama_get_logits_ith(self.context, index), row.nbytes
            )
        return {"arrays": arrays}


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Some back ends print.
    host = Host()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            reply = getattr(host, method)(*arguments)
        except (QdiffError, EngineFailure) as error:
            reply = {"error" if isinstance(error, QdiffError) else "failure": str(error)}
        arrays = reply.pop("arrays", {})
        reply["shapes"] = {name: array.shape for name, array in arrays.items()}
        replies.write(json.dumps(reply).encode() + b"\n")
        replies.writelines(array.tobytes() for array in arrays.values())
        replies.flush()
    os._exit(0)  # GPU back ends assert if a model outlives them.


if __name__ == "__main__":
    serve()
