import re
from dataclasses import replace

import numpy as np
import pytest
from support import peers
from support.texts import paragraphs, prose

import qdiff
from qdiff import QdiffError, measure_quality
from qdiff.making.demo import REPO, demo_file
from qdiff.making.seeded import Shape, write_seeded
from qdiff.numerics.presets import NUMERICS
from qdiff.quality.job import fingerprint
from qdiff.sources import open_model

PROMPTS = [paragraph[:30] for paragraph in paragraphs()[:6]]


@pytest.fixture(scope="module")
def table(quality_job):
    setups = ["candle-cpu", "exact", "exact:1"]
    return measure_quality(**quality_job, setups=setups, prompts=PROMPTS, raw=True, max_tokens=8)


def test_figures_equal_torchs_on_the_same_logits(quality_job, table):
    torch = peers.package("torch")
    path = quality_job["models"][1]
    passes = [(quality_job["reference"], "f32"), (path, "exact"), (path, "candle-cpu")]
    models = [qdiff.load(*source, threads=1) for source in passes]
    chunks = np.reshape(models[0].tokenizer.encode(quality_job["text"])[: 8 * 64], (8, 64))
    reference, yardstick, row = (
        torch.distributions.Categorical(
            logits=torch.tensor(np.array([m.logits(c[:-1], 31) for c in chunks])).double()
        )
        for m in models
    )
    kl = torch.distributions.kl_divergence
    agree = row.logits.argmax(-1) == reference.logits.argmax(-1)
    expected = {
        "mean_kl": kl(reference, row).mean(),
        "p99_kl": kl(reference, row).quantile(0.99),
        "weights_kl": kl(reference, yardstick).mean(),
        "arithmetic_kl": kl(yardstick, row).mean(),
        "top1_agreement": agree.double().mean(),
        "perplexity": (-row.log_prob(torch.tensor(chunks[:, 33:])).mean()).exp(),
    }
    found = table.rows[3]
    assert (found.model, found.setup, found.emulated) == ("Q4_0.gguf", "candle-cpu", True)
    for name, value in expected.items():
        assert getattr(found, name).value == pytest.approx(float(value), rel=1e-5), name


def test_other_weights_really_differ_and_the_same_bits_do_not(table):
    differs = {(pair.a, pair.b): pair.differs for pair in table.pairs}
    assert differs[1, 4]
    assert not differs[1, 2]
    assert table.rows[1].arithmetic_kl is None
    assert table.rows[2].arithmetic_kl.value == 0


def test_forks_are_those_of_generated_text(quality_job, table):
    reference = qdiff.load(quality_job["reference"], "f32", threads=1)
    model = qdiff.load(quality_job["models"][1], threads=1)
    expected = []
    for ids in map(model.tokenizer.encode, PROMPTS):
        pairs = zip(*(m.generate(ids, 8).generated for m in (model, reference)), strict=False)
        expected.append(next((at for at, (a, b) in enumerate(pairs, 1) if a != b), None))
    assert any(expected)
    assert table.rows[4].forks.positions == tuple(expected)
    assert table.rows[5].arithmetic_forks.rate.value == 0


def test_the_most_precise_setup_is_the_yardstick(quality_job):
    quality = measure_quality(**quality_job | {"chunks": 2}, setups=["exact", "f32"])
    assert quality.yardstick == "f32"
    assert 0 < quality.rows[0].arithmetic_kl.value < 1e-6


def test_a_text_shorter_than_the_context_is_one_chunk(quality_job):
    quality = measure_quality(**quality_job | {"text": "The rain in Spain stays in the plain."})
    assert quality.chunks == 1
    assert quality.rows[0].mean_kl.interval is None
    assert (quality.pairs[0].p_value, quality.pairs[0].differs) == (None, False)


def reported(job, stop=None, **changes):
    """The result, or None if it is interrupted after `stop` tasks, and the first count seen."""
    counts = []

    def progress(label, done, total):
        counts.append(done)
        if done == stop:
            raise KeyboardInterrupt

    try:
        return measure_quality(**job | changes, progress=progress), counts[0]
    except KeyboardInterrupt:
        return None, counts[0]


def test_an_interrupted_job_resumes_to_the_same_bits(quality_job, journals):
    job = quality_job | {"prompts": PROMPTS[:3], "max_tokens": 4}
    whole, _ = reported(job)
    assert reported(job, stop=4) == (None, 0)
    (journal,) = journals.iterdir()
    journal.write_bytes(journal.read_bytes()[:-5])  # As if the power had failed.
    assert reported(job, stop=9) == (None, 3)
    assert reported(job, threads=2) == (whole, 9)
    assert not list(journals.iterdir())


def test_only_the_same_job_resumes(quality_job, journals):
    reported(quality_job, stop=2)
    for change in {"text": prose()[5:]}, {"setups": "f32"}, {"reference_setup": "exact"}:
        assert reported(quality_job, stop=1, **change) == (None, 0)
    assert reported(quality_job, stop=3) == (None, 2)
    assert reported(quality_job, stop=1, resume=False) == (None, 0)


@pytest.mark.parametrize(("format", "resumes"), [("Q8_0", True), ("IQ2_XS", False)])
def test_a_journal_of_an_older_exact_resumes_only_with_the_same_bits(
    format, resumes, seeded, monkeypatch
):
    files = [open_model(seeded("llama", format))]
    today = fingerprint(files, ["exact"])
    monkeypatch.setitem(NUMERICS, "exact", replace(NUMERICS["exact"], version=1))
    assert (fingerprint(files, ["exact"]) == today) == resumes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text": " \n"}, "text is empty"),
        ({"text": "Hi"}, "only 2 tokens"),
        ({"models": []}, "nothing to measure"),
        ({"setups": "exatc"}, "Did you mean exact"),
        ({"context": 2}, "context is 2"),
        ({"context": 9000}, "room for 8192"),
        ({"chunks": 0}, "chunks is 0"),
        ({"prompts": ["a"], "max_tokens": 9000}, "prompt 1 .* past the model's context"),
        ({"reference": "model.safetensors"}, "Give the folder"),
        ({"reference": REPO}, "vocabularies of 517 and 49152"),
    ],
)
def test_bad_input_is_refused(quality_job, changes, message):
    with pytest.raises(QdiffError, match=message):
        measure_quality(**quality_job | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocabulary": 600}, "vocabularies of 517 and 600"),
        ({"metadata": {"tokenizer.ggml.tokens": ["x"] * 517}}, "token 3 is 'Ā' and 'x'"),
        ({"layers": 3}, "depth is 2 and 3"),
        ({"family": "qwen3"}, "family is llama and qwen3"),
        ({"ffn_width": 512}, r"blk.0.ffn_down.weight is \(256, 256\) and \(256, 512\)"),
    ],
)
def test_a_reference_of_another_model_is_refused(quality_job, tmp_path, changes, message):
    other = write_seeded(tmp_path / "other.gguf", replace(Shape(ffn_width=256), **changes), "F16")
    with pytest.raises(QdiffError, match=message):
        measure_quality(**quality_job | {"reference": other})


def test_padding_that_the_converter_dropped_is_ignored(quality_job, tmp_path):
    types = open_model(quality_job["reference"]).numbers("tokenizer.ggml.token_type")
    padded = {"tokenizer.ggml.token_type": np.append(types, np.full(11, 5, np.int32))}
    shape = Shape(ffn_width=256, vocabulary=528, metadata=padded)
    reference = write_seeded(tmp_path / "padded.gguf", shape, "F32")
    rows = measure_quality(**quality_job | {"reference": reference}).rows
    assert rows[0].mean_kl.value == pytest.approx(
        measure_quality(**quality_job).rows[0].mean_kl.value
    )


def llama_perplexity(reference, model, text, folder, context, chunks):
    """The perplexity and the mean KL divergence of llama.cpp's two passes."""
    (folder / "text").write_text(text, encoding="utf-8")
    flags = ["-t", 1, "-c", context, "--chunks", chunks, "--kl-divergence-base", folder / "logits"]
    flags += ["-f", folder / "text", "--no-escape", "--flash-attn", "off"]
    peers.run("llama-perplexity", "-m", reference, *flags)
    flags += ["--kl-divergence", "-ub", 16]  # Too few for BLAS, so that activations are rounded.
    for _ in range(5):  # On a busy machine it can exit before its summary is printed.
        if "Same top p:" in (printed := peers.run("llama-perplexity", "-m", model, *flags).stdout):
            break
    return [float(re.search(rf"Mean +{n} *: +(\S+)", printed)[1]) for n in (r"PPL\(Q\)", "KLD")]


@pytest.mark.parametrize("bos", [False, True])
def test_figures_are_llama_perplexitys(tmp_path, bos):
    shape = Shape(ffn_width=256, metadata={"tokenizer.ggml.add_bos_token": bos})
    reference, model = write_seeded(tmp_path / "f32.gguf", shape, "F32"), tmp_path / "q.gguf"
    peers.run("llama-quantize", reference, model, "Q4_K_M", 1)
    text = "<|im_end|> is only text here. " + prose(5000)
    perplexity, kl = llama_perplexity(reference, model, text, tmp_path, 64, 40)
    (row,) = measure_quality(
        model, "llamacpp-cpu", reference=reference, text=text, context=64, chunks=40, threads=1
    ).rows
    assert row.perplexity.value == pytest.approx(perplexity, rel=0.005)
    assert row.mean_kl.value == pytest.approx(kl, rel=0.05)


def test_the_demos_q4_k_m_is_as_good_as_llama_quantizes(tmp_path):
    theirs = tmp_path / "theirs.gguf"
    peers.run("llama-quantize", demo_file("BF16"), theirs, "Q4_K_M", 2)
    ours, theirs = measure_quality(
        [demo_file("Q4_K_M"), theirs], reference=REPO, text=prose(), context=256, chunks=4
    ).rows
    assert ours.perplexity.value == pytest.approx(theirs.perplexity.value, rel=0.01)
    assert ours.mean_kl.value == pytest.approx(theirs.mean_kl.value, rel=0.1)
