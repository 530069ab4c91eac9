"""Reads the public surface of the installed qdiff, through nothing but that surface."""

import argparse
import inspect
import json
import os
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

from release import stored
from support.command_line import qdiff as command

import qdiff

# What the release keeps in a user's cache, and the sizes by which it knows those files.
DEMO_FILES = {
    "models/SmolLM2-135M-Instruct-Q8_0.gguf": 144_810_944,
    "models/SmolLM2-135M-Instruct-Q4_K_M.gguf": 105_454_016,
}


def parameters(function):
    """A callable's arguments, in order."""
    found = []
    for one in inspect.signature(function).parameters.values():
        if one.name not in ("self", "cls"):
            default = {} if one.default is one.empty else {"default": _plain(one.default)}
            found.append({"name": one.name, "kind": one.kind.name.lower(), **default})
    return found


def _plain(value):
    if isinstance(value, qdiff.Sampling):
        names = "temperature", "top_k", "top_p", "min_p", "seed"
        return {name: getattr(value, name) for name in names}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else "<object>"


def broken_calls(old, new):
    """How a call that suited the parameters `old` could fail, or mean another thing, with `new`."""
    today = {one["name"]: one for one in new}
    for place, was in enumerate(old):
        name = was["name"]
        if (now := today.pop(name, None)) is None:
            yield f"{name} is gone"
            continue
        if now["kind"] not in (was["kind"], "positional_or_keyword"):
            yield f"{name} is now {now['kind']}"
        if was["kind"] != "keyword_only" and new.index(now) != place:
            yield f"{name} has moved"
        if "default" in was and now.get("default", ...) != was["default"]:
            yield f"{name} has another default"
    for name, now in today.items():
        if "default" not in now and not now["kind"].startswith("var_"):
            yield f"{name} is new and required"


class _Built(BaseException):
    """Stops a command once its parser is built."""


def flags(name):
    """By each spelling, what a command's flag takes. Positional arguments are `#1` and so on."""
    seen = []

    def stop(parser, *_, **__):
        seen.append(parser)
        raise _Built

    entries = {"parse_known_args": stop, "parse_known_intermixed_args": stop}
    with mock.patch.multiple(argparse.ArgumentParser, **entries), suppress(_Built):
        command(*name.split()[1:], "--help")
    assert seen, f"`{name}` is gone"
    found, place = {}, 0
    for action in seen[0]._actions:
        place += not action.option_strings
        for spelling in action.option_strings or [f"#{place}"]:
            found[spelling] = {
                "values": 1 if action.nargs is None else action.nargs,
                "default": _plain(action.default),
                "required": action.required and action.nargs not in ("*", "?"),
                "repeats": isinstance(action, argparse._AppendAction),
                "choices": action.choices and list(action.choices),
            }
    return found


def broken_flags(old, new):
    """How a command line that suited the flags `old` could fail, or change, with `new`."""
    for name, was in old.items():
        if (now := new.get(name)) is None:
            yield f"{name} is gone"
            continue
        wider = {1: ("?", "*", "+"), "?": ("*",), "+": ("*",)}.get(was["values"], ())
        if now["values"] not in (was["values"], *wider) or was["repeats"] > now["repeats"]:
            yield f"{name} takes other values"
        if not was["required"] and now["default"] != was["default"]:
            yield f"{name} has another default"
        if now["choices"] and not (was["choices"] and {*was["choices"]} <= {*now["choices"]}):
            yield f"{name} has fewer choices"
    for name, now in new.items():
        if now["required"] and not old.get(name, {}).get("required"):
            yield f"{name} is now required"


def fields(value, path=""):
    """The type of each field of a JSON value, by paths such as `.runs[].name`. None for null."""
    kinds = {dict: "object", list: "list", str: "text", bool: "flag", type(None): None}
    found = {path: kinds.get(type(value), "number")} if path else {}
    inner = []
    if isinstance(value, dict):
        inner = [(item, f"{path}.{key}") for key, item in value.items()]
    elif isinstance(value, list):
        inner = [(item, f"{path}[]") for item in value]
    for item, place in inner:
        found |= {key: kind or found.get(key) for key, kind in fields(item, place).items()}
    return found


def broken_fields(old, new):
    for path, kind in old.items():
        if path not in new:
            yield f"{path} is gone"
        elif kind and new[path] and new[path] != kind:
            yield f"{path} is now {new[path]}"


def printed(case, path, folder):
    """The object that a command prints, on inputs that fill its lists."""
    model, run = ("-m", path, "-t", 1), stored.FOLDER / "run.safetensors"
    if case == "qdiff":
        return _demo(path, folder)
    if case == "capture":
        with _server() as url:
            asked = "--url", url, "--name", "tiny", "-p", "hi", "-o", folder / "captured.npz"
            return _json("capture", "server", "-m", path, *asked)
    (folder / "text").write_text(stored.TEXT)
    (folder / "prompts").write_text("One\nTwo\n")
    scored = "--reference", path, "-f", folder / "text", "--prompts", folder / "prompts"
    words = {
        "run": (*model, "-p", "hi", "-n", 2),
        "compare": ("candle-cpu", "f32", *model, "-p", "hello"),
        "compare fork": (run, _forked(run, folder), *model, "--no-cures"),
        "check": (*model, "-p", "hi", "-n", 2, "--device", "cpu"),
        "verify": (run, *model),
        "inspect": (path, "-p", "hi"),
        "devices": ("--no-probe",),
        "diagnose logits": (_without_taps(path, folder), *model),
        "diagnose taps": (run, *model),
        "quality": ("exact", "candle-cpu", *model, *scored, "-c", 16, "--chunks", 3, "-n", 2),
        "bench": (*model, "-p", 4, "-n", 2, "-r", 1),
    }[case]
    return _json(case.split()[0], *words)


def _json(*words):
    outcome = command(*words, "--json")
    assert outcome.out, outcome.err
    return outcome.json


def _forked(path, folder):
    """The same run, but for a last step that prefers another token."""
    run = qdiff.load_run(path)
    logits = run.logits.copy()
    token = int(logits[-1].argmin())
    logits[-1, token] = logits.max() + 1
    qdiff.Run(run.tokens, logits, next_token=token).save(folder / "forked.npz")
    return folder / "forked.npz"


def _without_taps(path, folder):
    model = qdiff.load(path, "candle-cpu", threads=1)
    qdiff.record(model, stored.IDS, 8, ignore_eos=True).save(folder / "logits.npz")
    return folder / "logits.npz"


def _demo(path, folder):
    """The experiment, with the tiny model where a user's cache has the demo's files."""
    for name, size in DEMO_FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(path.read_bytes())
        os.truncate(folder / name, size)  # A GGUF may have padding at its end.
    with mock.patch.dict("os.environ", QDIFF_CACHE=str(folder)):
        return _json("-t", 1)


@contextmanager
def _server():
    """The least that passes for a server with the OpenAI API."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": "Hi"}}]}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def results(path):
    """One of each kind of object whose attributes the docs name."""
    model, judge = qdiff.load(path, threads=1), qdiff.Judge(path, threads=1)
    run = qdiff.load_run(stored.FOLDER / "run.safetensors", path)
    quality = qdiff.measure_quality(**stored.quality_job(path, path))
    speeds = qdiff.bench(path, prompt=4, generated=0, rounds=1, threads=1)
    return {
        "Model": model,
        "tokenizer": model.tokenizer,
        "decoder": model.tokenizer.stream(),
        "Prompt": qdiff.build_prompt(model.file, model.tokenizer, text="Why?"),
        "Generation": model.generate(stored.IDS, 1),
        "Step": next(iter(model.stream(stored.IDS, 1))),
        "Session": model.session(8),
        "Sampling": qdiff.Sampling(),
        "QMatMul": qdiff.QMatMul.from_gguf(path, "blk.0.ffn_up.weight", threads=1),
        "Run": run,
        "Diagnosis": judge.diagnose(run),
        "Judge.compare": judge.compare(run, run),
        "Quality": quality,
        "quality row": quality.rows[0],
        "quality figure": quality.rows[0].mean_kl,
        "quality forks": quality.rows[0].forks,
        "quality pair": quality.pairs[0],
        "bench": speeds,
        "bench timing": speeds.ours[0],
    }
