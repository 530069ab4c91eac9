"""Small GGUF files, written by the `gguf` package or byte by byte."""

import struct

import gguf
import numpy as np


def write_gguf(path, metadata=(), tensors=(), architecture="llama", alignment=None, **options):
    """A value may be (value, type) or (values, item type); a tensor may be (bytes, format)."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, given in dict(metadata).items():
        value, kind = given if isinstance(given, tuple) else (given, None)
        if isinstance(value, list):
            writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, kind)
        else:
            kind = gguf.GGUFValueType.get_type(value) if kind is None else kind
            writer.add_key_value(key, value, kind)
    for name, given in dict(tensors).items():
        values, kind = given if isinstance(given, tuple) else (given, None)
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def some_tensors(count=3):
    random = np.random.default_rng(0)
    return {f"blk.{n}.weight": random.standard_normal((3, 33), np.float32) for n in range(count)}


def string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def key(name, kind, payload):
    return string(name) + struct.pack("<I", kind) + payload


def entry(name, extents, kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(extents)}QIQ", len(extents), *extents, kind, offset)


def raw_gguf(keys=(), entries=(), data=b"", version=3):
    """A file that no honest writer would make."""
    header = b"GGUF" + struct.pack("<IQQ", version, len(entries), len(keys))
    header += b"".join([*keys, *entries])
    return header + bytes(-len(header) % 32) + data


def rewritten(source, path, architecture="llama", **changes):
    """A copy of a llama file, under another architecture's name or with other keys."""
    reader, metadata = gguf.GGUFReader(source), {}
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            metadata[name.replace("llama.", f"{architecture}.")] = field.contents(), field.types[-1]
    tensors = {one.name: (one.data, one.tensor_type) for one in reader.tensors}
    return write_gguf(path, metadata | changes, tensors, architecture)
