import multiprocessing
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import qdiff
from qdiff import QdiffError, Sampling
from qdiff.engine import runner
from qdiff.files.formats import FORMATS
from qdiff.sources import open_model

IDS = list(range(10, 40))
WARM = Sampling(temperature=1.5, top_k=50, seed=7)


@pytest.fixture(scope="module")
def model(seeded):
    return qdiff.load(seeded(), threads=2)


def test_greedy_generation_follows_the_logits(model):
    generated = model.generate(IDS, 12, ignore_eos=True).generated
    assert generated == model.logits(IDS + generated[:-1], last=12).argmax(1).tolist()


def test_streaming_batches_and_a_reused_prefix_give_one_run(model):
    settings = {"sampling": WARM, "ignore_eos": True}
    alone = model.generate(IDS, 16, digest=True, **settings)
    steps = list(model.stream(IDS, 16, **settings))
    assert ([s.token for s in steps], "".join(s.text for s in steps)) == (
        alone.generated,
        alone.text,
    )
    assert model.generate_batch([[3], IDS, IDS[:9]], 16, digest=True, **settings)[1] == alone

    session = model.session(64)
    model.generate([*IDS[:20], 99], 5, session=session)
    for _ in range(2):  # The second time, the whole prompt is in the cache.
        assert model.generate(IDS, 16, session=session, digest=True, **settings) == alone


@pytest.mark.parametrize("name", FORMATS)
def test_no_chunking_changes_a_bit_in_any_format(seeded, name, rng):
    model, ids = qdiff.load(seeded("llama", name)), rng.integers(517, size=140)
    whole = model.logits(ids)
    for _ in range(4):
        cuts = np.unique(rng.integers(1, len(ids), rng.integers(1, 60)))
        session = model.session(len(ids))
        np.testing.assert_array_equal(np.vstack([*map(session.feed, np.split(ids, cuts))]), whole)


def test_streamed_logits_come_in_bounded_blocks(model, monkeypatch):
    whole = model.logits(IDS)
    monkeypatch.setattr(runner, "STEP_LOGITS", 7 * model.vocabulary_size)
    blocks = list(model.session().feed_stream(IDS, last=20))
    assert [len(block) for block in blocks] == [7, 7, 6]
    np.testing.assert_array_equal(np.vstack(blocks), whole[10:])


def test_generation_ends_at_a_stop_token_which_has_no_text(model, seeded):
    first, second = model.generate(IDS, 2, ignore_eos=True).generated
    file = open_model(seeded())
    stopping = replace(file, metadata={**file.metadata, "tokenizer.ggml.eos_token_id": second})
    result = qdiff.load(stopping).generate(IDS, 10)
    assert (result.generated, result.text) == ([first, second], model.tokenizer.decode([first]))


def test_generation_ends_when_the_context_is_full(seeded):
    model = qdiff.load(seeded(), context=33)
    assert len(model.generate(IDS, 10, ignore_eos=True).generated) == 4
    assert model.generate(IDS, 0).generated == []


def test_a_preset_rounds_by_the_size_of_the_call(seeded):
    metal, floats = qdiff.load(seeded(), "candle-metal"), qdiff.load(seeded(), "f32")
    assert np.abs(metal.logits([5]) - floats.logits([5])).max() < 2e-5
    assert np.abs(metal.logits([5, 6])[:1] - floats.logits([5])).max() > 2e-4


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_use_the_model(model):
    expected, queue = model.logits(IDS), multiprocessing.get_context("fork").SimpleQueue()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: queue.put((model.logits(IDS) == expected).all())
    )
    child.start()
    child.join(30)
    assert child.exitcode == 0
    assert queue.get()


def test_a_paused_stream_refuses_a_session_that_was_used_meanwhile(model):
    session = model.session(128)
    for start in (lambda: model.stream(IDS, 4, session=session), lambda: session.feed_stream(IDS)):
        stream = start()
        next(stream)
        model.generate([1, 2, 3], 2, session=session)
        with pytest.raises(QdiffError, match="was paused"):
            next(stream)
        np.testing.assert_array_equal(session.feed([4]), model.logits(session.tokens, last=1))


def test_a_tensor_that_the_forward_pass_would_ignore_is_refused(seeded):
    file = open_model(seeded())
    with pytest.raises(QdiffError, match=r"blk\.1\..* has no place"):
        qdiff.load(replace(file, metadata={**file.metadata, "llama.block_count": 1}))


def test_bad_input_is_named(model, seeded, monkeypatch):
    other = qdiff.load(seeded(), context=8)
    for call, message in [
        (lambda: model.logits([]), "prompt is empty"),
        (lambda: model.logits([1, 517]), "517 is out of range"),
        (lambda: model.logits([-1]), "-1 is out of range"),
        (lambda: model.logits("text"), "sequence of integers"),
        (lambda: model.logits([[1, 2]]), "sequence of integers"),
        (lambda: model.logits([1], last=-1), "last is -1"),
        (lambda: other.generate(IDS), "past the context"),
        (lambda: model.session(4).feed(IDS), "past the context"),
        (lambda: model.generate(IDS, session=other.session()), "another model's"),
        (lambda: model.taps(IDS, ["blk.9.attn"]), "no tap"),
        (lambda: qdiff.load(seeded(), threads=0), "threads is 0"),
        (lambda: model.generate(IDS, 2.5), "whole number"),
        (lambda: qdiff.load(seeded(), context=4e3), "whole number"),
    ]:
        with pytest.raises(QdiffError, match=message):
            call()
    monkeypatch.setenv("QDIFF_ISA", "sse9")
    with pytest.raises(QdiffError, match="cannot run QDIFF_ISA=sse9"):
        qdiff.load(seeded())


def test_a_program_ends_cleanly_while_a_daemon_thread_is_in_a_call(seeded):
    program = """
import sys, threading, qdiff
model, started = qdiff.load(sys.argv[1], threads=2), threading.Event()
def work():
    while True:
        model.logits(list(range(60)))
        started.set()
threading.Thread(target=work, daemon=True).start()
started.wait()
"""
    done = subprocess.run([sys.executable, "-c", program, seeded()], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_callers_rounding_mode_changes_no_bit_and_is_kept(seeded):
    """The model is loaded inside it too, and its angles are computed in Python."""
    program = """
import ctypes, ctypes.util, platform, sys, numpy, qdiff
path = sys.argv[1]
upward = int(sys.argv[2]) * (0x800 if platform.machine() == "x86_64" else 0x400000)
sampling, _ = qdiff.Sampling(1.3, top_p=0.9), qdiff.load
libm = ctypes.CDLL(ctypes.util.find_library("m"))
libm.fesetround(upward)
print(qdiff.load(path).generate(range(70), 5, sampling=sampling, digest=True).digest)
print(qdiff.QMatMul.from_gguf(path, "blk.0.attn_q.weight")(numpy.ones(256)).tobytes())
assert libm.fegetround() == upward
"""
    commands = ([sys.executable, "-c", program, seeded("gemma3"), mode] for mode in "01")
    assert len({subprocess.check_output(command) for command in commands}) == 1
