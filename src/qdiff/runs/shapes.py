"""Brings the arrays that engines write to one type and shape, or says what is wrong with them."""

import numpy as np
from numpy.typing import ArrayLike

from qdiff.arrays import Array, Floats, Integers
from qdiff.errors import QdiffError
from qdiff.runs.containers import BFLOAT
from qdiff.runs.rows import blocks, gathered


def integers(name: str, value: ArrayLike, axes: int) -> Integers:
    array = np.asarray(value)
    if array.dtype.kind not in "iu" and array.size:
        raise QdiffError(f"{name} holds {array.dtype.name} values. Save it as integers.")
    return _with_axes(name, array, axes).astype(np.int64, copy=False)


def number(name: str, value: ArrayLike) -> int:
    array = integers(name, value, 1)
    if array.size != 1:
        raise QdiffError(f"{name} holds {array.size} values. Save one integer.")
    return int(array[0])


def rows(name: str, value: ArrayLike) -> Floats:
    """Float32 [rows, width], or float64 if that is what was given."""
    array = np.asarray(value)
    is_bfloat = array.dtype.kind == "V" and array.dtype.itemsize == BFLOAT.itemsize
    if array.dtype.kind != "f" and not is_bfloat:
        raise QdiffError(
            f"{name} holds {array.dtype.name} values. Save it as F64, F32, F16 or BF16."
        )
    if not array.size:
        raise QdiffError(f"{name} is empty. Save at least one row, or leave it out.")
    held = np.float64 if array.dtype.itemsize > 4 else np.float32
    array = _with_axes(name, array, 2)
    if array.dtype == held:
        return array
    parts = map(_from_bfloat, blocks(array)) if is_bfloat else blocks(array)
    return gathered(parts, held, *array.shape)


def _from_bfloat(block: Array) -> Floats:
    return (block.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def _with_axes(name: str, array: Array, axes: int) -> Array:
    """Add or drop axes of length 1: a batch of one, or one kept around each step's row."""
    shape = array.shape
    while array.ndim > axes and 1 in array.shape:
        array = array.squeeze(array.shape.index(1))
    if array.ndim > axes:
        wanted = "[tokens]" if axes == 1 else "[rows, width]"
        raise QdiffError(f"{name} has the shape {list(shape)}. Save one sequence, as {wanted}.")
    return array.reshape((1,) * (axes - array.ndim) + array.shape)
