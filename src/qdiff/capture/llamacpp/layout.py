"""Finds the fields of llama.cpp's parameter structs, whatever the build.

The structs gain fields every few weeks, and a user's library seldom comes with its header. So each
struct is an opaque buffer, larger than any version's, which is safe to pass by value on every ABI.
Its fields are found from landmarks among the defaults that the library itself returns.
"""

import ctypes
import struct
from collections.abc import Mapping
from typing import Any

from qdiff.errors import QdiffError

Fields = dict[str, tuple[int, str]]  # Each field's offset, and its code for `struct`.


class Params(ctypes.Structure):
    _fields_ = (("words", ctypes.c_uint64 * 64),)

    def set(self, fields: Fields, values: Mapping[str, Any]) -> None:
        for name in fields.keys() & values.keys():
            offset, code = fields[name]
            struct.pack_into(code, self, offset, values[name])


def _unknown(what: str) -> QdiffError:
    return QdiffError(
        f"this build of llama.cpp lays out its {what} in a way that qdiff does not know. Use a "
        "build from September 2025 or later, or run its llama-server and `qdiff capture server`."
    )


def context_fields(defaults: bytes) -> Fields:
    # Four enums that default to -1, then the rotation's base and scale (0) and YaRN's factor (-1).
    enums = defaults.find(struct.pack("4i3f", -1, -1, -1, -1, 0, 0, -1))
    threads = defaults.find(struct.pack("2i", 4, 4), 0, max(enums, 0))
    # The callback and its data, the cache's two types (F16), the abort callback and its data.
    callback = defaults.find(struct.pack("2P2i2P", 0, 0, 1, 1, 0, 0), max(enums, 0) + 48)
    switches = defaults[callback + 40 : callback + 45]
    if min(enums, threads, callback) < 0 or switches != bytes([0, 1, 1, 1, 1]):
        raise _unknown("context parameters")
    yarn = ("yarn_ext_factor", "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow")
    return {
        **_in_a_row(0, "I", "n_ctx", "n_batch", "n_ubatch"),
        **_in_a_row(threads, "i", "n_threads", "n_threads_batch"),
        **_in_a_row(
            enums, "i", "rope_scaling_type", "pooling_type", "attention_type", "flash_attn_type"
        ),
        **_in_a_row(enums + 16, "f", "rope_freq_base", "rope_freq_scale", *yarn),
        "yarn_orig_ctx": (enums + 40, "I"),
        "cb_eval": (callback, "P"),
        **_in_a_row(callback + 16, "i", "type_k", "type_v"),
        **_in_a_row(callback + 41, "?", "offload_kqv", "no_perf", "op_offload", "swa_full"),
        "kv_unified": (callback + 45, "?"),
    }


def model_fields(defaults: bytes) -> Fields:
    # Four null pointers end with the overrides. Switches follow, and repacking is the last one on.
    for switches in range(56, 160, 8):
        flags = defaults[switches : switches + 6]
        if not any(defaults[switches - 32 : switches]) and any(flags):
            break
    else:
        raise _unknown("model parameters")
    if struct.unpack_from("2P4xi", defaults) != (0, 0, 1) or max(flags) > 1:
        raise _unknown("model parameters")
    return {
        "devices": (0, "P"),
        **_in_a_row(16, "i", "n_gpu_layers", "split_mode"),
        "kv_overrides": (switches - 8, "P"),
        "use_extra_bufts": (switches + flags.rindex(1), "?"),
    }


def _in_a_row(start: int, code: str, *names: str) -> Fields:
    return {name: (start + i * struct.calcsize(code), code) for i, name in enumerate(names)}


class Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", ctypes.c_int32),
        ("token", ctypes.POINTER(ctypes.c_int32)),
        ("embd", ctypes.c_void_p),
        ("pos", ctypes.POINTER(ctypes.c_int32)),
        ("n_seq_id", ctypes.c_void_p),
        ("seq_id", ctypes.c_void_p),
        ("logits", ctypes.POINTER(ctypes.c_int8)),
    )


class Tensor(ctypes.Structure):
    """The start of `ggml_tensor`."""

    _fields_ = (
        ("type", ctypes.c_int32),
        ("buffer", ctypes.c_void_p),
        ("ne", ctypes.c_int64 * 4),
        ("nb", ctypes.c_size_t * 4),
        ("op_params_and_flags", ctypes.c_int32 * 18),
        ("src", ctypes.c_void_p * 10),
        ("view_and_data", ctypes.c_void_p * 3),
        ("name", ctypes.c_char * 64),
    )


def check_tensor(address: int, name_address: int) -> None:
    if name_address - address != Tensor.name.offset:
        raise _unknown("tensors")


def pack_overrides(overrides: list[tuple[str, int, Any]]) -> bytes:
    """An array of `llama_model_kv_override`, which ends with an empty key."""
    codes = ("q120x", "d120x", "?127x", "128s")
    return b"".join(
        struct.pack(
            f"i128s4x{codes[tag]}", tag, key.encode(), x.encode() if isinstance(x, str) else x
        )
        for key, tag, x in [*overrides, ("", 0, 0)]
    )
