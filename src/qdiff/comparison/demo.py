"""Bare `qdiff`: candle's CPU against its Metal back end, on one small model in two formats."""

from dataclasses import dataclass, replace

from qdiff.comparison.compare import compare, gpu_sides
from qdiff.comparison.cures import against_one_batch
from qdiff.comparison.results import Comparison, Cure
from qdiff.engine.model import GREEDY, load
from qdiff.files.model_file import ModelFile
from qdiff.making.demo import demo_file
from qdiff.numerics.setup import Setup
from qdiff.progress import Progress
from qdiff.sources import open_model
from qdiff.text.prompt import build_prompt
from qdiff.text.tokenizer import Tokenizer

CPU, METAL, CPU_DEQ, METAL_DEQ = "candle-cpu", "candle-metal", "candle-cpu+deq", "candle-metal+deq"
QUANTIZATIONS = ("Q8_0", "Q4_K_M")
FORKING = "Q4_K_M"
# Whether 8-bit noise meets a near tie is chance, so there are more to try after the first.
QUESTIONS = ("What is Rust?", "What is Python?", "Tell me about the Moon.", "Write a short poem.")
# With no system message: the file's own template would add one.
TEMPLATE = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


@dataclass(frozen=True)
class Experiment:
    quantization: str
    question: str
    comparison: Comparison
    exact: Cure  # `exact` on the CPU against a real GPU, or else against the plain kernels.
    without_fork: tuple["Experiment", ...] = ()  # The questions that were tried first.


def experiment(
    *, threads: int | None = None, progress: Progress | None = None
) -> tuple[Experiment, ...]:
    """One experiment for each file. The first call downloads the model and quantizes it."""
    paths = {name: demo_file(name, progress) for name in QUANTIZATIONS}
    on_gpu, notes = gpu_sides()
    sides = list(dict.fromkeys([CPU, METAL, CPU_DEQ, METAL_DEQ, "f32", *on_gpu, "exact"]))
    results = []
    for quantization, path in paths.items():
        file, tried = open_model(path), list[Experiment]()
        tokenizer = Tokenizer(file)
        for question in QUESTIONS:
            prompt = build_prompt(file, tokenizer, text=TEMPLATE.format(question), raw=True)
            found = compare(file, sides, prompt, cures=False, threads=threads, progress=progress)
            found = replace(found, notes=(*notes, *found.notes))
            tried.append(Experiment(quantization, question, found, _exact(found, file, threads)))
            switched = Setup.parse(CPU).switch  # Then both sides are dequantized, and never fork.
            if found.pair(CPU, METAL).fork or quantization != FORKING or switched:
                break
        results.append(replace(tried[-1], without_fork=tuple(tried[:-1])))
    return tuple(results)


def _exact(found: Comparison, file: ModelFile, threads: int | None) -> Cure:
    own = found.side("exact")
    for side in found.runs:
        if side.name.startswith("exact@"):
            return Cure("exact", (own, side), found.pair(own.name, side.name))
    scalar = load(file, "exact", threads=threads, isa="scalar")
    return against_one_batch("exact", own, "exact in scalar code, in one batch", scalar, GREEDY)
