"""One quantized matrix product, on its own."""

import os

import numpy as np
from numpy.typing import ArrayLike

from qdiff.arrays import Floats
from qdiff.backends import open_backend
from qdiff.backends.interface import Program, Segment
from qdiff.errors import QdiffError
from qdiff.files.formats import FORMATS
from qdiff.files.model_file import ModelFile
from qdiff.files.tensor import Tensor
from qdiff.graph.builder import Builder, matmul_plan
from qdiff.host import default_floats
from qdiff.numerics import exact
from qdiff.numerics.rules import MatMulRule
from qdiff.numerics.setup import Setup
from qdiff.sources import open_model

OWN_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}


class QMatMul:
    """`x @ weights.T` under a setup. The weights stay packed, unless it says `+deq` or `+deq16`.

    `data` holds the rows of a matrix of `shape` (rows, columns) in a GGUF format such as "Q4_K".
    """

    def __init__(
        self,
        data: bytes | ArrayLike,
        format: str,
        shape: tuple[int, int],
        setup: str | Setup = "exact",
        *,
        threads: int | None = None,
        isa: str | None = None,
    ) -> None:
        self.setup, self.shape = Setup.parse(setup), (int(shape[0]), int(shape[1]))
        self._tensor = _tensor(data, format, *self.shape)
        self._backend = open_backend(self.setup, threads, isa)
        self._programs: dict[MatMulRule, Program] = {}
        self._program(1)

    @classmethod
    def from_gguf(
        cls,
        model: str | os.PathLike[str] | ModelFile,
        name: str,
        setup: str | Setup = "exact",
        *,
        threads: int | None = None,
        isa: str | None = None,
    ) -> "QMatMul":
        """The product with one of a file's matrices, such as "blk.0.attn_q.weight"."""
        tensor = open_model(model).tensors.get(name)
        if tensor is None or len(tensor.shape) != 2:
            raise QdiffError(f"the file has no matrix {name!r}. `qdiff inspect` lists its tensors.")
        shape = tensor.rows, tensor.columns
        return cls(tensor.data, tensor.format.name, shape, setup, threads=threads, isa=isa)

    @property
    def form(self) -> str:
        """One of "packed", "deq" (float32) and "deq16" (float16)."""
        return self.setup.form

    @property
    def nbytes(self) -> int:
        """The memory of the weights in this form."""
        return matmul_plan(self._tensor, self.setup, 1)[0].bytes

    @default_floats()
    def __call__(self, x: ArrayLike) -> Floats:
        """[..., columns] to [..., rows], in float32 (float64 under `reference`)."""
        x = np.asarray(x, np.float64 if self.setup.numerics.arithmetic == "float64" else np.float32)
        rows, columns = self.shape
        if x.shape[-1:] != (columns,):
            raise QdiffError(f"the input's shape is {x.shape}. Its last axis must be {columns}.")
        tokens = np.ascontiguousarray(exact.flush(x) if self.setup.is_exact else x)
        tokens = tokens.reshape(-1, columns)
        program, y = self._program(len(tokens)), np.empty((len(tokens), rows), x.dtype)
        for first in range(0, len(tokens), self._backend.step_tokens):
            step = tokens[first : first + self._backend.step_tokens]
            segment = Segment(None, 0, len(step), len(step))
            y[first : first + len(step)] = program.run({"x": step}, [segment])["y"]
        if self.setup.is_exact and not np.isfinite(y).all():
            raise QdiffError(exact.NOT_FINITE)
        return y.reshape(*x.shape[:-1], rows)

    @default_floats()
    def _program(self, tokens: int) -> Program:
        _, rule = matmul_plan(self._tensor, self.setup, tokens)
        if rule not in self._programs:
            build = Builder(self.setup)
            y = build.matmul("y", build.input("x", self.shape[1]), self._tensor, None, tokens)
            self._programs[rule] = self._backend.compile(build.graph(y))
        return self._programs[rule]


def _tensor(data: bytes | ArrayLike, name: str, rows: int, columns: int) -> Tensor:
    if name not in FORMATS:
        raise QdiffError(f"unknown format {name!r}. Choose from {', '.join(FORMATS)}.")
    held = FORMATS[name]
    if rows < 1 or columns < 1 or columns % held.block:
        raise QdiffError(
            f"the shape is {(rows, columns)}. {name} needs rows of whole blocks of {held.block}."
        )
    packed = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else np.asarray(data)
    if packed.dtype not in (np.uint8, OWN_TYPES.get(name, np.uint8)):
        raise QdiffError(f"the data is {packed.dtype}, which is not {name}. Give its bytes.")
    if packed.flags.writeable or not packed.flags.c_contiguous:
        packed = packed.copy()  # Some back ends read it again later.
    if packed.nbytes != rows * held.row_bytes(columns):
        raise QdiffError(
            f"{rows} x {columns} weights in {name} take {rows * held.row_bytes(columns)} bytes, "
            f"not {packed.nbytes}. Check the format and the shape."
        )
    return Tensor("the matrix", held, (rows, columns), packed.view(np.uint8).reshape(rows, -1))
