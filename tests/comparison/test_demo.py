"""The whole experiment, on the real model."""

import pytest

import qdiff
from qdiff.comparison.demo import CPU, CPU_DEQ, METAL, METAL_DEQ
from qdiff.reports.terminal.demo import report
from qdiff.reports.terminal.layout import render

PROMPT = (1, 4093, 198, 1780, 314, 36828, 47, 2, 198, 1, 520, 9531, 198)
TEXT = "Rust is a modern, high-performance, and object-oriented programming language developed by Brian K"  # noqa: E501


@pytest.fixture(scope="module")
def experiments():
    return qdiff.experiment()


def test_q8_0_gives_the_figures_that_were_measured_on_a_mac(experiments):
    found = experiments[0].comparison

    def difference(a, b):
        return found.pair(a, b).distance.first_step_max_abs_diff

    assert found.prompt.ids == PROMPT
    assert found.side("f32").text == found.side(METAL).text == TEXT
    assert difference(METAL, "f32") == pytest.approx(0.0154, abs=0.0005)
    assert 0.3 < difference(CPU, METAL) < 1.5
    assert 0.3 < difference(CPU, "f32") < 1.5
    assert 0 < difference(CPU_DEQ, METAL_DEQ) < 1e-4


def test_q4_k_m_forks_and_dequantizing_restores_metals_text(experiments):
    found = experiments[1].comparison
    assert found.pair(CPU, METAL).fork
    assert found.side(CPU_DEQ).text == found.side(METAL).text
    assert (found.verdict, found.causes) == ("expected", ("activation-quantization",))


def test_exact_meets_itself_and_is_closer_to_the_truth_than_metal(experiments):
    for one in experiments:
        exact, metal = (one.comparison.side(name).from_reference for name in ("exact", METAL))
        assert exact.first_step_max_abs_diff < min(0.007, metal.first_step_max_abs_diff)
        assert one.exact.pair.identical


def test_the_report_shows_it_all_in_80_columns(experiments):
    page = render(*report(experiments), width=80)
    assert max(map(len, page.splitlines())) <= 80
    words = " ".join(page.split())
    assert "emulated" in words
    assert experiments[1].question in words
    for a, b in (CPU, METAL), (CPU_DEQ, METAL), (METAL, METAL_DEQ), (CPU_DEQ, METAL_DEQ):
        figures = (e.comparison.pair(a, b).distance.first_step_max_abs_diff for e in experiments)
        assert f"{a} vs {b} " + " ".join(f"{figure:.5f}" for figure in figures) in words
