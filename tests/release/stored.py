"""The inputs from which the release wrote the files in `stored/`."""

from pathlib import Path

import qdiff

FOLDER = Path(__file__).with_name("stored")
IDS = [5, 60, 7, 300, 41]
TEXT = "The same file gives different text on each device, because each rounds in its own way. " * 3
TAP = "blk.0.attn_k"
SAMPLING = {"temperature": 1.3, "top_k": 100, "top_p": 0.95, "min_p": 0.01, "seed": 5}
FIGURES = "mean_kl", "top1_agreement", "perplexity", "perplexity_ratio", "weights_kl"


def quality_job(model, reference):
    """Five tasks: three chunks, then two prompts."""
    return {
        "models": [model],
        "setups": ["exact", "candle-cpu"],
        "reference": reference,
        "reference_setup": "exact",
        "text": TEXT,
        "context": 16,
        "chunks": 3,
        "prompts": ["One", "Two"],
        "max_tokens": 4,
        "threads": 1,
    }


def figures(quality):
    row = quality.rows[0]
    return {name: getattr(row, name).value for name in FIGURES}, list(row.forks.positions)


def generations(path, sampling):
    """Tokens, text and digests under `exact:1`, by each way to generate."""
    model = qdiff.load(path, "exact:1", threads=2)
    how = {"sampling": qdiff.Sampling(**sampling), "ignore_eos": True}
    long = [(7 * i * i + 3 * i + 11) % 517 for i in range(70)]

    def plain(one):
        return {"generated": list(one.generated), "text": one.text, "digest": one.digest}

    batch = model.generate_batch([IDS, long, long[:65] + IDS, [9], IDS], 6, digest=True, **how)
    session, turns = model.session(128), []
    # A start, a continuation, a cut into the cache, the same again, and nothing in common.
    for ids in long[:60], long, long[:30] + IDS, long[:30] + IDS, IDS:
        turn = model.generate(ids, 6, session=session, digest=True, **how)
        turns.append(plain(turn) | {"held": len(session)})
    return {
        "generate_batch": [plain(one) for one in batch],
        "session": turns,
        "stream": [[step.token, step.text] for step in model.stream(long, 8, **how)],
    }
