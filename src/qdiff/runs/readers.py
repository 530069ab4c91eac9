"""Reads what other programs save: llama-results, llama-debug, and a server's response."""

import struct
from dataclasses import replace
from pathlib import Path

import numpy as np

from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.runs.replies import NotAResponse, parse_chunks, read_reply, unfenced
from qdiff.runs.responses import ResponseReader
from qdiff.runs.run import Run
from qdiff.runs.texts import printed_run
from qdiff.text.intended import IntendedPrompt
from qdiff.text.prompt import Prompt, read_text
from qdiff.text.tokenizer import Tokenizer

DEBUG_ENDINGS = ("-tokens.bin", "-prompt.txt", ".bin", ".txt")
TEXT_ENDINGS = (".txt", ".text", ".out", ".log", ".md")
RESPONSE_STARTS = (b"{", b"[", b"data:", b"event:", b":", b"HTTP/", b"```")


def read_foreign(
    path: Path, file: ModelFile | None, prompt: str | Prompt | IntendedPrompt | None
) -> Run:
    try:
        with path.open("rb") as stream:
            start = stream.read(64)
        if start.startswith(b"GGUF"):
            return _llama_results(path, start)
        if written := debug_files(path):
            return _llama_debug(written[0])
    except OSError as error:
        raise QdiffError(
            f"cannot read {error.filename}: {error.strerror}. Check the path."
        ) from None
    # Whatever its encoding, and after any byte-order mark.
    start = start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    is_text = path.suffix.lower() in TEXT_ENDINGS
    if start.startswith(RESPONSE_STARTS) or path.suffix.lower() in (".json", ".jsonl"):
        try:
            return _response(path, file, prompt)
        except NotAResponse:
            if not is_text:  # A model may write JSON too.
                raise
    if path.name.startswith("llamacpp-") and (not is_text or start.startswith(b"0: ")):
        raise QdiffError(f"{path} needs llama-debug's -tokens.bin beside it. Copy that too.")
    if is_text:
        if file is None or prompt is None:
            raise QdiffError(f"{path} is a text, and not a run file. Give its prompt with -p.")
        tokenizer = Tokenizer(file)
        meant = IntendedPrompt.of(prompt, file, tokenizer)
        return printed_run(path, meant, tokenizer)
    raise QdiffError(
        f"{path} is not a run file. Give safetensors or .npz with tokens and logits, the output of "
        "llama-results or llama-debug, a server's response, or a text in a .txt file."
    )


def debug_files(path: Path) -> list[Path]:
    """The four files of llama-debug, its tokens first, if `path` is one of them."""
    for ending in DEBUG_ENDINGS:
        stem = path.name.removesuffix(ending)
        if stem != path.name and path.with_name(stem + DEBUG_ENDINGS[0]).exists():
            return [path.with_name(stem + each) for each in DEBUG_ENDINGS]
    return []


def _llama_results(path: Path, start: bytes) -> Run:
    import gguf  # qdiff's own reader is for models, and takes no tensor of integers.

    try:
        is_results = struct.unpack_from("<Q", start, 8) == (2,)  # Its count of tensors.
        tensors = {t.name: t.data for t in gguf.GGUFReader(path).tensors} if is_results else {}
        tokens = np.array(tensors["tokens"])
        # The dimensions are declared the wrong way round: the data has a row for each token.
        logits = np.asarray(tensors["logits"]).reshape(len(tokens), -1)
    except (KeyError, IndexError, ValueError, struct.error):
        raise QdiffError(
            f"{path} is a GGUF, but not a whole output of llama-results. "
            "Give a model with -m, and a run file here."
        ) from None
    return Run(tokens, logits, prompt_length=len(tokens), engine="llama-results")


def _llama_debug(tokens_path: Path) -> Run:
    stem = tokens_path.name.removesuffix("-tokens.bin")
    if stem.endswith("-embeddings"):
        raise QdiffError(f"{stem}.bin holds embeddings. Run llama-debug without --embedding.")
    tokens, logits = tokens_path.read_bytes(), tokens_path.with_name(f"{stem}.bin").read_bytes()
    if not tokens or not logits or len(tokens) % 4 or len(logits) % 4:
        raise QdiffError(f"the files of {stem} are cut off. Run llama-debug --save-logits again.")
    return Run(np.frombuffer(tokens, "<i4"), np.frombuffer(logits, "<f4"), engine="llama-debug")


def _response(
    path: Path, file: ModelFile | None, prompt: str | Prompt | IntendedPrompt | None
) -> Run:
    if file is None:
        raise QdiffError(f"{path} is a server's response, which needs its model. Give that too.")
    try:
        chunks = parse_chunks(unfenced(read_text(path)))
    except (ValueError, RecursionError) as error:
        raise NotAResponse(
            f"{path} is not whole JSON: {error}. Save the response as it came."
        ) from None
    try:
        reply = read_reply(chunks)
        return replace(ResponseReader(file).run(reply, prompt), engine=reply.server or "a server")
    except QdiffError as error:
        raise type(error)(f"{path}: {error}") from None
