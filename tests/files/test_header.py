import struct

import gguf
import numpy as np
import pytest
from support import peers
from support.gguf_files import entry, key, raw_gguf, some_tensors, string, write_gguf

from qdiff.errors import QdiffError
from qdiff.files.header import read_header

Type = gguf.GGUFValueType
HUGE = 2**64 - 1


def array(kind, count, payload=b""):
    return struct.pack("<IQ", kind, count) + payload


def test_values_of_every_type_come_back(tmp_path):
    numbers = {kind: 7 for kind in Type if "INT" in kind.name}
    numbers |= {Type.INT8: -7, Type.UINT64: HUGE, Type.FLOAT32: 0.5, Type.FLOAT64: 0.1}
    values = numbers | {Type.BOOL: True, Type.STRING: "é🦙"}
    metadata = {kind.name: (value, kind) for kind, value in values.items()}
    metadata |= {f"{kind.name}s": ([value] * 2, kind) for kind, value in values.items()}
    metadata["nested"] = [[1, 2], [3]]
    read = read_header(write_gguf(tmp_path / "m.gguf", metadata).read_bytes()).metadata
    for kind, value in values.items():
        assert (read[kind.name], type(read[kind.name])) == (value, type(value))
        assert list(read[f"{kind.name}s"]) == [value] * 2
    assert [list(inner) for inner in read["nested"]] == [[1, 2], [3]]


def test_a_real_header_reads_as_in_the_gguf_package():
    path = peers.llama_cpp_source() / "models" / "ggml-vocab-llama-spm.gguf"
    fields = gguf.GGUFReader(path).fields
    expected = {name: field.contents() for name, field in fields.items() if name[:5] != "GGUF."}
    read = read_header(path.read_bytes()).metadata
    assert {k: v if np.isscalar(v) else list(v) for k, v in read.items()} == expected


def test_a_file_cut_anywhere_is_called_cut_off(tmp_path):
    metadata = {"tokens": ["a", "bc"], "scores": [1.0, 2.0]}
    whole = write_gguf(tmp_path / "m.gguf", metadata, some_tensors(2)).read_bytes()
    header = read_header(whole)
    for size in range(1, header.data_start + header.tensors[-1].end):
        with pytest.raises(QdiffError, match="cut off"):
            read_header(whole[:size])


HOSTILE = {
    "tensors, and the limit": b"GGUF" + struct.pack("<IQQ", 3, HUGE, 0),
    "keys, and the limit": b"GGUF" + struct.pack("<IQQ", 3, 0, HUGE),
    "bytes in a name": raw_gguf([struct.pack("<Q", HUGE)]),
    "bytes in a string": raw_gguf([key("k", Type.STRING, struct.pack("<Q", HUGE))]),
    "header claims more": raw_gguf([key("k", Type.ARRAY, array(Type.FLOAT64, 2**61))]),
    "claims more than the limit": raw_gguf(
        [key("k", Type.ARRAY, array(Type.STRING, 2, struct.pack("<Q", HUGE) + string("a")))]
    ),
    "strings in arrays": raw_gguf([key("k", Type.ARRAY, array(Type.STRING, 2**40))]),
    "inside one another": raw_gguf([key("k", Type.ARRAY, array(Type.ARRAY, 1) * 5000)]),
    "65,537 arrays": raw_gguf([key("k", Type.ARRAY, array(Type.ARRAY, HUGE, array(0, 0) * 70000))]),
    "value has the unknown type 13": raw_gguf([key("k", 13, b"")]),
    "array has the unknown type 13": raw_gguf([key("k", Type.ARRAY, array(13, 0))]),
    r"'k\\n' comes twice": raw_gguf([key("k\n", Type.UINT8, b"\1")] * 2),
    "general.alignment": raw_gguf([key("general.alignment", Type.UINT32, bytes(4))]),
    "alignment is not a number": raw_gguf([key("general.alignment", Type.STRING, string("32"))]),
    "5 dimensions": raw_gguf([], [entry("t", [1] * 5)]),
    r"shape \(0, 4\)": raw_gguf([], [entry("t", [4, 0])]),
    "impossible in Q8_0": raw_gguf([], [entry("t", [33], kind=8)], bytes(99)),
    "rows in 't'": raw_gguf([], [entry("t", [4, 2**32, 2**32])]),  # 0 bytes, in 64 bits
    "columns in 't'": raw_gguf([], [entry("t", [2**62])]),
    "ggml type 99": raw_gguf([], [entry("t", [4], kind=99)]),
    "Q4_0_4_4.*Q4_0 file": raw_gguf([], [entry("t", [32], kind=31)]),
    "not aligned": raw_gguf([], [entry("t", [4], offset=4)], bytes(99)),
    "cut off": raw_gguf([], [entry("t", [16], offset=2**64 - 32)], bytes(99)),
    "'a' overlaps 'b'": raw_gguf([], [entry("a", [16]), entry("b", [4], offset=32)], bytes(99)),
    "same name": raw_gguf([], [entry("t", [4]), entry("t", [4], offset=32)], bytes(99)),
}


@pytest.mark.parametrize("cause", HOSTILE)
def test_a_false_count_length_or_offset_is_refused(cause):
    with pytest.raises(QdiffError, match=cause):
        read_header(HOSTILE[cause])
