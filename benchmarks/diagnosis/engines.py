"""Count false alarms on other engines. Record each once, then judge the folder as often as needed.

    PYTHONPATH=tests python benchmarks/diagnosis/engines.py record ENGINE CHECKPOINT BF16.gguf \
        Q8_0.gguf FOLDER
    PYTHONPATH=tests python benchmarks/diagnosis/engines.py judge BF16.gguf Q8_0.gguf FOLDER

CHECKPOINT is the publisher's folder, whose weights are those of the BF16 file. Install the engine
first: mlx-lm, tinygrad, onnxruntime-genai, openvino-genai, ctranslate2 or mistralrs.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from support import llama_cpp
from support.texts import paragraphs

import qdiff
from qdiff.runs import Run
from qdiff.sources import open_model
from qdiff.text.tokenizer import Tokenizer

QUESTIONS = "What is Rust?", "Why is the sky blue?"


def scripts(args):
    """A prompt at once and then single tokens: with a row for each token, and as a chat has."""
    tokenizer = Tokenizer(open_model(args.bf16))
    for paragraph, prompt, rows in ((210, 32, 48), (215, 24, 25))[: args.prompts]:
        ids = tokenizer.encode(" ".join(paragraphs()[paragraph:][:3]))[:48]
        yield Run(ids, batch_sizes=[prompt] + [1] * (48 - prompt), followed=True), rows


def fed(args, start):
    """`start()` gives a new sequence: a function from a call's ids and position to its logits."""
    for script, rows in scripts(args):
        step, ends = start(), np.cumsum(script.calls).tolist()
        spans = zip([0, *ends], ends, strict=False)
        logits = np.vstack([step(script.tokens[a:b].tolist(), a) for a, b in spans])
        yield replace(script, logits=logits[-rows:].astype(np.float32))


def mlx(args, scratch):
    import mlx.core as mx
    from mlx_lm import load
    from mlx_lm.models.cache import KVCache, QuantizedKVCache

    def start(cache):
        caches = [cache() for _ in model.layers]
        return lambda ids, _: np.array(model(mx.array([ids]), cache=caches)[0].astype(mx.float32))

    model = load(args.checkpoint)[0]
    yield "BF16", args.bf16, fed(args, partial(start, KVCache))
    model.set_dtype(mx.float32)
    yield "float32", args.bf16, fed(args, partial(start, KVCache))
    for bits in (8, 4):
        cache = partial(QuantizedKVCache, bits=bits)
        yield f"{bits}-bit cache", args.bf16, fed(args, partial(start, cache))


def tinygrad(args, scratch):
    from tinygrad import Tensor, TinyJit, UOp
    from tinygrad.llm.model import Transformer

    def forward(tokens, position):
        x = model.token_embd(tokens).float()
        for block in model.blk:
            x = block(x, position)
        return model.output(model.output_norm(x)).realize()

    def step(ids, position):
        position = UOp.variable("start_pos", 0, 63).bind(position)
        return (decode if len(ids) == 1 else forward)(Tensor([ids]), position).numpy()[0]

    model, decode = Transformer.from_gguf(args.q8_0, 64, realize=True)[0], TinyJit(forward)
    yield "default", args.q8_0, fed(args, lambda: step)


def onnxruntime(args, scratch):
    import onnxruntime as ort

    ort.disable_telemetry_events()
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
    subprocess.run([*builder, "-i", args.checkpoint, "-o", scratch, "-c", scratch], check=True)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(scratch / "model.onnx", options)
    pasts = [x for x in session.get_inputs() if x.name.startswith("past")]

    def start():
        cache = {x.name: np.zeros((1, x.shape[1], 0, 64), np.float32) for x in pasts}

        def step(ids, position):
            mask = np.ones((1, position + len(ids)), np.int64)
            names = [name.replace("past_key_values", "present") for name in cache]
            inputs = {"input_ids": np.array([ids]), "attention_mask": mask, **cache}
            logits, *presents = session.run(["logits", *names], inputs)
            cache.update(zip(cache, presents, strict=True))
            return logits[0]

        return step

    yield "float32", args.bf16, fed(args, start)


def openvino(args, scratch):
    import openvino as ov
    import openvino_genai

    (scratch / "model.gguf").symlink_to(Path(args.q8_0).resolve())
    openvino_genai.LLMPipeline(scratch / "model.gguf", "CPU", enable_save_ov_model=True)

    def start(model):
        request = model.create_infer_request()

        def step(ids, position):
            inputs = {
                "input_ids": np.array([ids]),
                "attention_mask": np.ones((1, position + len(ids)), np.int64),
                "position_ids": position + np.arange(len(ids))[None],
                "beam_idx": np.zeros(1, np.int32),
            }
            return request.infer(inputs)[0][0]

        return step

    floats = {"INFERENCE_PRECISION_HINT": "f32"}
    unrounded = floats | {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    for name, settings in {
        "default": {},
        "float32": floats,
        "float32 activations": unrounded,
        "float32 activations, f16 cache": unrounded | {"KV_CACHE_PRECISION": "f16"},
    }.items():
        settings = settings | {"INFERENCE_NUM_THREADS": 1}
        model = ov.Core().compile_model(scratch / "openvino_model.xml", "CPU", settings)
        yield name, args.q8_0, fed(args, partial(start, model))


def ctranslate2(args, scratch):
    import ctranslate2

    ctranslate2.converters.TransformersConverter(args.checkpoint).convert(str(scratch / "model"))
    model = ctranslate2.Generator(str(scratch / "model"), compute_type="float32", intra_threads=1)

    def runs():
        for script, rows in scripts(args):
            logits = np.array(model.forward_batch([script.tokens.tolist()]))[0]
            yield replace(script, logits=logits[-rows:], batch_sizes=[len(logits)])

    yield "float32", args.bf16, runs()


def mistralrs(args, scratch):
    """It gives only the top log-probabilities of tokens that it chose."""
    from mistralrs import ChatCompletionRequest, ModelDType, Runner, Which

    model = qdiff.load(args.bf16, threads=1)

    def runs(which):
        runner = Runner(which, prefix_cache_n=0, token_source="none")
        for question in QUESTIONS[: args.prompts]:
            prompt = qdiff.build_prompt(model.file, model.tokenizer, text=question).ids
            settings = {"max_tokens": 24, "logprobs": True, "top_logprobs": 20}
            messages = [{"role": "user", "content": question}]
            request = ChatCompletionRequest(messages, "default", temperature=0, **settings)
            response = runner.send_chat_completion_request(request)
            assert response.usage.prompt_tokens == len(prompt)
            rows = [step.top_logprobs for step in response.choices[0].logprobs.content]
            ids = np.array([[top.token for top in row] for row in rows])
            logprobs = np.array([[top.logprob for top in row] for row in rows])
            chosen = ids[np.arange(len(ids)), logprobs.argmax(1)].tolist()
            yield Run([*prompt, *chosen[:-1]], None, ids, logprobs, prompt_length=len(prompt))

    yield "float32", args.bf16, runs(Which.Plain(args.checkpoint, dtype=ModelDType.F32))
    folder, name = os.path.split(args.q8_0)
    yield "GGUF", args.q8_0, runs(Which.GGUF(folder, name, args.checkpoint))


def llamacpp(args, scratch):
    def runs(flags):
        with llama_cpp.engine(args.q8_0, flags) as engine:
            for script, rows in scripts(args):
                run = engine.run(script)
                yield replace(run, logits=run.logits[-rows:], positions=None)

    for flags in ("-fa off", "-fa on -ub 16", *(f"-fa on -ctk {x} -ctv {x}" for x in CACHES)):
        yield flags, args.q8_0, runs(flags)


CACHES = "q8_0", "q4_0"
ENGINES = mlx, tinygrad, onnxruntime, openvino, ctranslate2, mistralrs, llamacpp


def record(args):
    engine = next(engine for engine in ENGINES if engine.__name__ == args.engine)
    with tempfile.TemporaryDirectory() as scratch:
        for setting, path, runs in engine(args, Path(scratch)):
            for index, run in enumerate(runs):
                folder = args.folder / Path(path).name
                folder.mkdir(parents=True, exist_ok=True)
                run.save(folder / f"{index} {args.engine} {setting}.safetensors")


def judge(args):
    counts = defaultdict(Counter)
    for path in (args.bf16, args.q8_0):
        judge = qdiff.Judge(path, threads=1)
        for run in sorted((args.folder / Path(path).name).iterdir()):
            found = judge.diagnose(run)
            counts[run.name.split()[1]][found.verdict] += 1
            print(f"{run.stem}: {found.verdict}. {found.summary}", flush=True)
    for engine, verdicts in counts.items():
        print(engine, dict(verdicts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for command in (record, judge):
        own = commands.add_parser(command.__name__)
        own.set_defaults(command=command)
        if command is record:
            own.add_argument("engine", choices=[engine.__name__ for engine in ENGINES])
            own.add_argument("checkpoint")
            own.add_argument("--prompts", type=int, choices=(1, 2), default=2)
        own.add_argument("bf16")
        own.add_argument("q8_0")
        own.add_argument("folder", type=Path)
    args = parser.parse_args()
    args.command(args)
