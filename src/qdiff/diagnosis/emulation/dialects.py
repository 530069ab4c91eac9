"""Files that correct engines read in more than one way."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from qdiff.families.architecture import read_architecture
from qdiff.files.model_file import ModelFile
from qdiff.numerics.presets import NUMERICS

LONG, SHORT = "rope_factors_long.weight", "rope_factors_short.weight"


@dataclass(frozen=True)
class Dialect:
    words: str
    file: ModelFile
    as_llama_cpp: bool


def other_dialects(file: ModelFile) -> Iterator[Dialect]:
    """Those that differ from `reference`'s, which is the publisher's."""
    own, llama_cpp = (read_architecture(file, x).layers for x in (None, NUMERICS["llamacpp-cpu"]))
    departure = "llama.cpp's YaRN in whole pairs"
    if [layer.window for layer in own] != [layer.window for layer in llama_cpp]:
        departure = "no sliding window, as in llama.cpp"
    if own != llama_cpp:
        yield Dialect(departure, file, as_llama_cpp=True)
    if any(r.short_divisors not in (None, r.divisors) for x in own if (r := x.rotation)):
        words = "LongRoPE's short factors, which engines take for short texts"
        short = replace(file, tensors={**file.tensors, LONG: file.tensors[SHORT]})
        yield Dialect(words, short, as_llama_cpp=False)
        if own != llama_cpp:
            yield Dialect(f"{words}, and {departure}", short, as_llama_cpp=True)
