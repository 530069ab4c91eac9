"""The demo's model: SmolLM2-135M-Instruct, quantized here from its publisher's safetensors."""

import hashlib
from pathlib import Path

from qdiff.errors import QdiffError
from qdiff.files.hub import download
from qdiff.files.model_file import ModelFile
from qdiff.making.checkpoint import open_checkpoint
from qdiff.making.convert import write_quantized
from qdiff.making.folder import read_json
from qdiff.progress import Progress
from qdiff.storage import cache_folder

NAME = "SmolLM2-135M-Instruct"
REPO = f"HuggingFaceTB/{NAME}"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
SOURCE_HASHES = {
    "config.json": "8eb740e8bbe4cff95ea7b4588d17a2432deb16e8075bc5828ff7ba9be94d982a",
    "tokenizer_config.json": "4ec77d44f62efeb38d7e044a1db318f6a939438425312dfa333b8382dbad98df",
    "tokenizer.json": "9ca9acddb6525a194ec8ac7a87f24fbba7232a9a15ffa1af0c1224fcd888e47c",
    "model.safetensors": "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c",
}
# The bytes in each file. A cached file of another size is written again.
SIZES = {
    "Q8_0": 144_810_944,
    "Q4_K_M": 105_454_016,
    "Q4_0": 91_726_784,
    "BF16": 270_885_824,
}


def demo_file(quantization: str, progress: Progress | None = None) -> Path:
    """The GGUF in the user's cache, which the first call downloads and quantizes."""
    if quantization not in SIZES:
        raise QdiffError(f"the demo has no {quantization!r} file. Choose {', '.join(SIZES)}.")
    path = cache_folder() / "models" / f"{NAME}-{quantization}.gguf"
    if not path.is_file() or path.stat().st_size != SIZES[quantization]:
        write_quantized(path, _source(progress), quantization, progress)
    return path


def _source(progress: Progress | None) -> ModelFile:
    for name, expected in SOURCE_HASHES.items():
        path = download(REPO, name, progress, REVISION)
        with path.open("rb") as stream:
            if hashlib.file_digest(stream, "sha256").hexdigest() != expected:
                raise QdiffError(
                    f"{name} of {REPO} has the wrong SHA-256. Delete {path.resolve()}, and retry."
                )
    checkpoint = open_checkpoint(path.parent)
    additions = {
        "general.name": NAME,
        "general.license": "apache-2.0",
        "general.source.url": f"https://huggingface.co/{REPO}",
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.padding_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": read_json(path.parent / "tokenizer_config.json")[
            "chat_template"
        ],
    }
    return ModelFile({**checkpoint.metadata, **additions}, checkpoint.tensors)
