"""Fuzz the header parser, and the tokenizer that is built from a header.

    pip install atheris
    python benchmarks/fuzz_header.py -max_total_time=600

Any error but a one-line QdiffError is a finding, and so is a slow input or a large allocation.
"""

import sys
import tempfile
from pathlib import Path

import atheris
import gguf
import numpy as np

with atheris.instrument_imports(include=["qdiff.files", "qdiff.text"]):
    from qdiff.errors import QdiffError
    from qdiff.files.header import read_header
    from qdiff.files.model_file import ModelFile
    from qdiff.text.tokenizer import Tokenizer


def write_seed(path: Path, model: str) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(8)
    writer.add_array("n", [[1, 2], [3]])
    writer.add_tokenizer_model(model)
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(["a", "<s>", "</s>", "b", "ab", "▁", "<0x0A>"])
    writer.add_token_types([1, 3, 4, 1, 1, 1, 6])
    writer.add_token_scores([0.0, 0.0, 0.0, -1.0, -2.0, -3.0, 0.0])
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(1)
    writer.add_tensor("v", np.ones(3, np.float32))
    writer.add_tensor("m", np.zeros((2, 18), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def parse(data: bytes) -> None:
    try:
        header = read_header(data)
        for tensor in header.tensors:
            assert 0 <= tensor.offset < tensor.end <= len(data) - header.data_start
        tokenizer = Tokenizer(ModelFile(header.metadata, {}))
        assert all(0 <= token < len(tokenizer) for token in tokenizer.stop_ids)
        tokenizer.decode(range(len(tokenizer)))
        tokenizer.decode(tokenizer.encode("<s>ab a\nb</s>"))
    except QdiffError as error:
        if "\n" in str(error):
            raise


def main() -> None:
    corpus = Path(tempfile.mkdtemp(prefix="qdiff-fuzz-"))
    for model in ("gpt2", "llama"):
        write_seed(corpus / model, model)
    limits = ["-timeout=10", "-malloc_limit_mb=256", "-rss_limit_mb=1024", "-max_len=4096"]
    atheris.Setup([*sys.argv, *limits, f"-artifact_prefix={corpus}/", str(corpus)], parse)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
