import pytest
from support.texts import prose

from qdiff.making.convert import write_quantized
from qdiff.making.seeded import Shape, write_seeded
from qdiff.sources import open_model


@pytest.fixture(scope="session")
def quality_job(tmp_path_factory):
    """Arguments for `measure_quality`: a seeded model in floats, and two files made from it."""
    folder = tmp_path_factory.mktemp("quality")
    reference = write_seeded(folder / "f32.gguf", Shape(ffn_width=256), "F32")
    models = [
        write_quantized(folder / f"{name}.gguf", open_model(reference), name)
        for name in ("Q8_0", "Q4_0")
    ]
    sizes = {"context": 64, "chunks": 8, "threads": 1}
    return {"models": models, "reference": reference, "text": prose(20_000), **sizes}


@pytest.fixture
def journals(tmp_path, monkeypatch):
    monkeypatch.setenv("QDIFF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "quality"
