"""The next step after a comparison: an engine's own setting, or a command that can be pasted."""

from dataclasses import dataclass, replace

from qdiff.comparison.results import Side
from qdiff.diagnosis.catalogue.fixes import (
    OTHER_KERNELS,
    WIDER_ACTIVATIONS,
    WIDER_CACHE,
    WIDER_FLOATS,
    Fix,
)
from qdiff.diagnosis.catalogue.roundings import ACTIVATIONS, CACHE, HALF_PRECISION, ORDER
from qdiff.diagnosis.results import PairDiagnosis
from qdiff.files.model_file import ModelFile
from qdiff.host import quote
from qdiff.text.intended import IntendedPrompt

LONGEST_QUOTED = 60  # Characters of a prompt that a command spells out.
BISECT = Fix("Find the kernel that gives it.", **OTHER_KERNELS).words(None)
SAME_SAMPLER = "Give both a temperature of 0, or the same sampler and seed."
SAME_ORDER = Fix(
    "Give both the same device and batches.",
    llama_cpp="pass the same `-dev` and `-ub`, with `-np 1 --no-cache-prompt`",
    ollama="set `OLLAMA_NUM_PARALLEL=1`, and run `ollama stop` before each request",
)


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
    if a.presets and b.presets and a.presets[0] != b.presets[0] and a.generated != b.generated:
        steps.append(commands.presets(a.presets[0], b.presets[0]))
    widen = f"llama-quantize --allow-requantize {commands.model} f32.gguf F32"
    fixes = {
        ACTIVATIONS: replace(WIDER_ACTIVATIONS, llama_cpp=f"run the file that `{widen}` writes"),
        HALF_PRECISION: WIDER_FLOATS,
        CACHE: WIDER_CACHE,
        ORDER: SAME_ORDER,
    }
    sides = (side for side in (a, b) if side.setup is None or side.emulated)
    engines = [str(side.setup or side.run.setup or side.run.engine) for side in sides]
    if engines and found.causes and (fix := fixes.get(found.causes[0])):
        own = set(map(fix.words, engines))
        steps.append(own.pop() if len(own) == 1 else fix.words(None))
    if found.causes and not all(side.setup and side.setup.is_exact for side in (a, b)):
        command = f"qdiff run exact -m {commands.model} {commands.prompt}"
        steps.append(f"`{command}` gives the same bits everywhere.")
    return " ".join(steps) or None
