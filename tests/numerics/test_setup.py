import pytest

from qdiff.errors import QdiffError
from qdiff.numerics.setup import Setup


@pytest.mark.parametrize(
    "text", ["exact", "exact:1@cuda", "f32+deq16@vulkan", "llamacpp-cpu:neon+deq", "reference"]
)
def test_a_setup_prints_as_it_was_written(text):
    assert str(Setup.parse(text)) == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("candel-cpu", "Did you mean candle-cpu"),
        ("exact:9", "unknown numerics"),
        ("", "unknown numerics"),
        ("exact+", "unknown form"),
        ("exact+dequant", "unknown form"),
        ("exact@gpu", "unknown device"),
        ("candle-metal@metal", "runs on the CPU only"),
    ],
)
def test_a_mistyped_setup_is_named(text, message):
    with pytest.raises(QdiffError, match=message):
        Setup.parse(text)


@pytest.mark.parametrize(
    ("everything", "half", "form"),
    [("1", "", "deq"), ("no", "1", "deq"), ("0", "1", "deq16"), ("", "0", "packed")],
)
def test_only_candle_presets_obey_candles_switches(monkeypatch, everything, half, form):
    monkeypatch.setenv("CANDLE_DEQUANTIZE_ALL", everything)
    monkeypatch.setenv("CANDLE_DEQUANTIZE_ALL_F16", half)
    setup = Setup.parse("candle-metal")
    assert (setup.form, setup.switch is None) == (form, form == "packed")
    assert Setup.parse("llamacpp-cpu").form == Setup.parse("exact").form == "packed"
