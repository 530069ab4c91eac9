"""The bits of each version of `exact`, on every back end. Users hold these: never change one."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from support.backends import ISAS, TARGETS, backend_for, model_on

from qdiff import Sampling
from qdiff.cli import main
from qdiff.making.seeded import SHAPES

PINNED = json.loads(Path(__file__).with_name("exact-1.json").read_text())
SECOND = json.loads(Path(__file__).with_name("exact-2.json").read_text())  # Where it differs.
IDS = [(7 * i * i + 3 * i + 11) % 517 for i in range(66)]  # Past one tile, and Gemma's window.
QUESTION = [1, 4093, 198, 1780, 314, 36828, 47, 2, 198, 1, 520, 9531, 198]
SAMPLING = Sampling(temperature=1.3, top_k=100, top_p=0.95, min_p=0.01, seed=5)
# All that release 6eafcb2 loads, the widened ones too.
FORMATS = (
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
    *("TQ1_0", "TQ2_0", "MXFP4", "NVFP4"),
)

SCALED = {"llama.rope.scaling.factor": 4.0, "llama.rope.scaling.original_context_length": 32}
VARIANTS = {
    kind: replace(SHAPES["llama"], metadata=SCALED | {"llama.rope.scaling.type": kind})
    for kind in ("linear", "yarn")
}


@pytest.fixture(scope="module", params=TARGETS)
def backend(request):
    return backend_for(request.param)


def seeded_digest(backend, seeded, case, setup="exact:1"):
    shape, quantization = case.split()
    model = model_on(backend, seeded(VARIANTS.get(shape, shape), quantization), setup)
    return model.generate(IDS, 3, sampling=SAMPLING, ignore_eos=True, digest=True).digest


def smol_digest(backend, smol, quantization):
    return (
        model_on(backend, smol(quantization), "exact:1").generate(QUESTION, 2, digest=True).digest
    )


@pytest.mark.parametrize("case", PINNED["seeded"])
def test_seeded_digests_never_change(backend, seeded, case):
    assert seeded_digest(backend, seeded, case) == PINNED["seeded"][case]


@pytest.mark.parametrize("case", SECOND["seeded"])
def test_the_second_versions_digests_never_change(backend, seeded, case):
    assert seeded_digest(backend, seeded, case, "exact:2") == SECOND["seeded"][case]


def test_on_every_other_file_both_versions_give_one_digest(seeded):
    backend = backend_for(ISAS[0], threads=1)
    for case in sorted(PINNED["seeded"].keys() - SECOND["seeded"]):
        assert seeded_digest(backend, seeded, case, "exact:2") == PINNED["seeded"][case], case


def test_every_format_of_the_release_has_a_digest():
    assert not [name for name in FORMATS if f"llama {name}" not in PINNED["seeded"]]


@pytest.mark.parametrize("quantization", PINNED["smol"])
def test_smollm2s_digests_never_change(backend, smol, quantization):
    assert smol_digest(backend, smol, quantization) == PINNED["smol"][quantization]


def test_the_readmes_command_prints_the_readmes_digest_on_smollm2(capsys):
    readme = (Path(__file__).parents[2] / "README.md").read_text("utf-8")
    command = re.search(r"^qdiff (run .* --digest)$", readme, re.MULTILINE)[1]
    assert main(shlex.split(command)) == 0
    assert f"`{capsys.readouterr().out.splitlines()[-1]}`" in readme
