"""The next step after a comparison: an engine's own setting, or a command that can be pasted."""

from collections.abc import Iterator
from dataclasses import dataclass

from qdiff.comparison.results import Side
from qdiff.diagnosis.catalogue.roundings import ACTIVATIONS, CACHE, HALF_PRECISION, ORDER
from qdiff.diagnosis.results import PairDiagnosis
from qdiff.files.model_file import ModelFile
from qdiff.host import quote
from qdiff.text.intended import IntendedPrompt

LONGEST_QUOTED = 60  # Characters of a prompt that a command spells out.
OTHER_KERNELS = "In llama.cpp, try `-fa off`, then `-ctk f32 -ctv f32`, then `-dev none`."
# By cause, and then by engine: the setting that takes that difference away.
SETTINGS = {
    ACTIVATIONS: {
        "candle": "set `CANDLE_DEQUANTIZE_ALL=1`",
        "llama.cpp": "run the file that `llama-quantize --allow-requantize {} f32.gguf F32` writes",
        "Ollama": "pull the model's fp16 tag",
    },
    HALF_PRECISION: {
        "llama.cpp": "pass `-fa off -ctk f32 -ctv f32`",
        "Ollama": "start the server with `OLLAMA_FLASH_ATTENTION=0`",
        "MLX": "call `model.set_dtype(mx.float32)`",
        "transformers": "load with `dtype=torch.float32`",
    },
    CACHE: {
        "llama.cpp": "pass `-ctk f16 -ctv f16`",
        "Ollama": "start the server with `OLLAMA_KV_CACHE_TYPE=f16`",
        "MLX": "leave out `--kv-bits`",
    },
    ORDER: {
        "llama.cpp": "give both the same `-dev` and `-ub`, with `-np 1 --no-cache-prompt`",
        "Ollama": "set `OLLAMA_NUM_PARALLEL=1`, and run `ollama stop` before each request",
    },
}
# How each engine's name starts, in a preset or in a run's `engine`.
NAMES = {
    "candle": "candle",
    "llama": "llama.cpp",
    "ollama": "Ollama",
    "mlx": "MLX",
    "transformers": "transformers",
}


@dataclass(frozen=True)
class Commands:
    """Commands on the comparison's own model and prompt."""

    file: ModelFile
    meant: IntendedPrompt | None

    @property
    def model(self) -> str:
        return quote(str(self.file.path))

    @property
    def prompt(self) -> str:
        meant = self.meant
        if not meant or meant.words != [meant.message] or len(meant.words[0]) > LONGEST_QUOTED:
            return "-p PROMPT"
        return f"-p {quote(meant.words[0])}{'' if meant.prompt.templated else ' --raw'}"

    def verify(self, a: Side, b: Side) -> str:
        steps = (
            f"`qdiff check {side.setup} -m {self.model}`"
            if side.setup
            else f"`qdiff verify {quote(side.name)} -m {self.model}`"
            for side in (a, b)
        )
        return f"Find the side that is off with {' and '.join(steps)}."

    def right_ids(self) -> str:
        return f"See the right ids with `qdiff inspect {self.model} {self.prompt}`."

    def presets(self, first: str, second: str) -> str:
        command = f"qdiff compare {first} {second} -m {self.model} {self.prompt}"
        return f"`{command}` emulates both, and tries each fix."

    def baseline(self) -> str:
        command = f"qdiff capture llama.cpp -m {self.model} --follow RUNFILE -o base.safetensors"
        return (
            f"Record a baseline with `{command} -- -dev none -fa off -ctk f32 -ctv f32`, and "
            "compare each run with it."
        )


def closing_the_gap(a: Side, b: Side, found: PairDiagnosis, commands: Commands) -> str | None:
    """What to change in the real engines, if two honest sides should come closer."""
    steps = []
    if a.presets and b.presets and a.generated != b.generated:
        steps.append(commands.presets(a.presets[0], b.presets[0]))
    engines = dict.fromkeys(engine for side in (a, b) for engine in _engines(side))
    for engine in engines:
        causes = (cause for cause in found.causes if engine in SETTINGS.get(cause, {}))
        if settings := [SETTINGS[cause][engine].format(commands.model) for cause in causes]:
            steps.append(f"In {engine}, {', and '.join(settings[:2])}.")
    if found.causes and not all(side.setup and side.setup.is_exact for side in (a, b)):
        command = f"qdiff run exact -m {commands.model} {commands.prompt}"
        steps.append(f"`{command}` gives the same bits everywhere.")
    return " ".join(steps) or None


def _engines(side: Side) -> Iterator[str]:
    """The engine that a side is, or emulates. For a bare text, those that may have made it."""
    if side.setup is None and not side.run.setup and not side.run.engine:
        yield from ("candle", "llama.cpp")
    said = str(side.setup or side.run.setup or side.run.engine).lower()
    yield from (engine for start, engine in NAMES.items() if said.startswith(start))
