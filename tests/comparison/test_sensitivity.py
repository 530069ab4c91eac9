import numpy as np

import qdiff
from qdiff.backends.cpu import CpuBackend, instruction_sets


def moved(check):
    return {one.name for one in check.variations if one.digest != check.digest}


def test_nothing_changes_exact(seeded):
    check = qdiff.check(seeded(), max_tokens=4, threads=1)
    assert (check.verdict, moved(check)) == ("identical", set())
    assert {"batch", "cache", "threads"} <= {one.kind for one in check.variations}
    assert set(instruction_sets()) <= {one.name for one in check.variations}


def test_a_preset_shows_what_changes_it(seeded):
    check = qdiff.check(seeded(), "llamacpp-metal", max_tokens=4, threads=1)
    assert check.verdict == "expected"
    # Its kernels round from nine tokens a call.
    assert {"the prompt 4 at a time", "beside 8 other sequences"} <= moved(check)
    assert {"all of the prompt cached", "llamacpp-cpu"} <= moved(check)
    assert not {"the same again", "beside 1 other sequence", "2 threads"} & moved(check)


def test_a_kernel_that_breaks_exact_is_caught(seeded, monkeypatch):
    compile_graph = CpuBackend.compile

    def compile_wrongly(backend, graph):
        program = compile_graph(backend, graph)
        if backend.threads == 3:
            run = program.run
            program.run = lambda *step: {"logits": np.nextafter(run(*step)["logits"], 99)}
        return program

    monkeypatch.setattr(CpuBackend, "compile", compile_wrongly)
    check = qdiff.check(seeded(), max_tokens=2, threads=1)
    assert (check.verdict, moved(check)) == ("bug", {"3 threads"})
