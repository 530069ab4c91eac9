"""The flags of llama.cpp's programs that bear on the logits.

Its own parser is C++ with no stable interface, so the flags are read here.
"""

import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from qdiff.errors import QdiffError
from qdiff.files.formats import FORMATS
from qdiff.host import split_words

CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")
SWITCHED = {
    **dict.fromkeys(("on", "enabled", "true", "1"), 1),
    **dict.fromkeys(("off", "disabled", "false", "0"), 0),
    **dict.fromkeys(("auto", "-1"), -1),
}
OVERRIDE_TYPES: dict[str, Callable[[str], object]] = {
    "int": int,
    "float": float,
    "bool": {"true": True, "false": False}.__getitem__,
    "str": str,
}


def _one_of(choices: Mapping[str, int]) -> Callable[[str], int]:
    def choose(text: str) -> int:
        if text not in choices:
            raise ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return choices[text]

    return choose


def _from(least: int, **words: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if text in words or least <= int(text) < 2**31:
            return words[text] if text in words else int(text)
        raise ArgumentTypeError(f"{text} is out of range")

    return number


def _reciprocal(text: str) -> float:
    if not float(text):
        raise ArgumentTypeError("it cannot be 0")
    return 1 / float(text)


def _overrides(text: str) -> list[tuple[str, int, object]]:
    found = []
    for item in text.split(","):
        key, _, rest = item.partition("=")
        kind, _, value = rest.partition(":")
        try:
            found.append((key, list(OVERRIDE_TYPES).index(kind), OVERRIDE_TYPES[kind](value)))
        except (KeyError, ValueError):
            raise ArgumentTypeError(f"{item!r} is not KEY=int|float|bool|str:VALUE") from None
        if not 0 < len(key.encode()) < 128 or len(value.encode()) >= 128:
            raise ArgumentTypeError("a key and a value may each have 127 bytes")
    return found


_cache_type = _one_of({name: FORMATS[name.upper()].id for name in CACHE_TYPES})

# Each sets the field of that name in llama.h's parameters.
VALUES: dict[str, tuple[str, Callable[[str], object]]] = {
    "-t --threads": ("n_threads", _from(-1)),
    "-tb --threads-batch": ("n_threads_batch", _from(-1)),
    "-c --ctx-size": ("n_ctx", _from(0)),
    "-b --batch-size": ("n_batch", _from(1)),
    "-ub --ubatch-size": ("n_ubatch", _from(1)),
    "-fa --flash-attn": (
        "flash_attn_type",
        _one_of(SWITCHED),
    ),
    "-ctk --cache-type-k": ("type_k", _cache_type),
    "-ctv --cache-type-v": ("type_v", _cache_type),
    "-ngl --gpu-layers --n-gpu-layers": ("n_gpu_layers", _from(-1, all=999, auto=999)),
    "-sm --split-mode": ("split_mode", _one_of({"none": 0, "layer": 1, "row": 2})),
    "-dev --device": ("devices", lambda text: [] if text == "none" else text.split(",")),
    "--rope-scaling": ("rope_scaling_type", _one_of({"none": 0, "linear": 1, "yarn": 2})),
    "--rope-freq-base": ("rope_freq_base", float),
    "--rope-freq-scale": ("rope_freq_scale", float),
    "--rope-scale": ("rope_freq_scale", _reciprocal),
    "--yarn-ext-factor": ("yarn_ext_factor", float),
    "--yarn-attn-factor": ("yarn_attn_factor", float),
    "--yarn-beta-fast": ("yarn_beta_fast", float),
    "--yarn-beta-slow": ("yarn_beta_slow", float),
    "--yarn-orig-ctx": ("yarn_orig_ctx", _from(0)),
}
SWITCHES = {
    "--repack": ("use_extra_bufts", True),
    "-nr --no-repack": ("use_extra_bufts", False),
    "-kvo --kv-offload": ("offload_kqv", True),
    "-nkvo --no-kv-offload": ("offload_kqv", False),
    "--op-offload": ("op_offload", True),
    "--no-op-offload": ("op_offload", False),
    "--swa-full": ("swa_full", True),
    "-kvu --kv-unified": ("kv_unified", True),
    "-no-kvu --no-kv-unified": ("kv_unified", False),
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise QdiffError(f"in llama.cpp's flags, {message}.")


def split_flags(flags: str | Sequence[object]) -> list[str]:
    try:
        if isinstance(flags, str):
            return split_words(re.sub(r"[\\^`]\r?\n", " ", flags))
        return list(map(str, flags))
    except ValueError as error:
        raise QdiffError(f"cannot split llama.cpp's flags: {error}. Give a list.") from None


def read_flags(words: Sequence[str]) -> dict[str, Any]:
    """The parameters that the flags set, by their names in llama.h."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    for names, (field, convert) in VALUES.items():
        parser.add_argument(*names.split(), dest=field, type=convert)
    for names, (field, value) in SWITCHES.items():
        parser.add_argument(*names.split(), dest=field, action="store_const", const=value)
    parser.add_argument("--override-kv", dest="kv_overrides", type=_overrides, action="extend")

    # Checked first, since argparse would read an unknown -ts as -t with the value "s".
    known = [*" ".join([*VALUES, *SWITCHES]).split(), "--override-kv"]
    for word in words:
        if word.startswith("-") and word.lstrip("-")[:1].isalpha() and word not in known:
            firsts = " ".join(names.split()[0] for names in (*VALUES, *SWITCHES, "--override-kv"))
            raise QdiffError(
                f"qdiff cannot pass {word} to llama.cpp, and it may change the logits. "
                "Start llama-server with it and use "
                f"`qdiff capture server`, or keep to these: {firsts}."
            )
    return {name: x for name, x in vars(parser.parse_args(words)).items() if x is not None}
