"""Operations that carry a state of fixed size from each token to the next."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qdiff.arrays import Floats, Integers
from qdiff.files.tensor import Tensor
from qdiff.graph.functions import Decay, Scale, Sigmoid
from qdiff.graph.operation import Case, Op, Recurrent, Seeded, require, whole_blocks
from qdiff.numerics import activations, recurrence
from qdiff.numerics.exact import f32, flush
from qdiff.numerics.formula import Formula

MAX_TAPS = 8
MAX_KEY_SIZE = 256

_SILU = Formula.trace(activations.silu, 1)


@dataclass(frozen=True)
class Recurrence(Op):
    """Both definitions take one sequence's flat state, which they update, and its next tokens."""

    index: int  # Of its state, among the model's.

    @property
    def state(self) -> Recurrent:
        raise NotImplementedError

    def ideal(self, state: Floats, x: Floats, /, *others: Floats) -> Floats:
        raise NotImplementedError

    def exact(self, state: Floats, x: Floats, /, *others: Floats) -> Floats:
        raise NotImplementedError


@dataclass(frozen=True)
class Convolve(Recurrence):
    """A causal convolution of each channel by itself. Its state is the last `taps - 1` inputs.

    The products are summed from the oldest input to the newest. Then come the bias and SiLU.
    """

    weights: Tensor  # A vector: every channel's weight for the oldest input, then for the next.
    taps: int
    bias: Tensor | None = None
    silu: bool = True

    @property
    def channels(self) -> int:
        return self.weights.columns // self.taps

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return (self.weights,) if self.bias is None else (self.weights, self.bias)

    @property
    def state(self) -> Recurrent:
        return Recurrent(self.index, (self.taps - 1) * self.channels)

    def width(self, *inputs: int) -> int:
        whole_blocks(*inputs)
        require(2 <= self.taps <= MAX_TAPS, f"a convolution has 2 to {MAX_TAPS} taps")
        fits = inputs[0] * self.taps == self.weights.columns
        require(fits and (not self.bias or self.bias.columns == inputs[0]), "its weights must fit")
        return inputs[0]

    def ideal(self, state: Floats, x: Floats, /, *others: Floats) -> Floats:
        y = self._sum(state, x, *(vector.floats() for vector in self.vectors))
        return y / (1 + np.exp(-y)) if self.silu else y

    def exact(self, state: Floats, x: Floats, /, *others: Floats) -> Floats:
        y = self._sum(state, x, *(flush(vector.floats()) for vector in self.vectors))
        return _SILU(y) if self.silu else y

    def _sum(self, state: Floats, x: Floats, weights: Floats, bias: Floats | None = None) -> Floats:
        rows, weights = (
            np.vstack([state.reshape(-1, x.shape[1]), x]),
            weights.reshape(self.taps, -1),
        )
        state[:] = rows[len(x) :].ravel()
        y = rows[: len(x)] * weights[0]
        for tap in range(1, self.taps):
            y = y + rows[tap : tap + len(x)] * weights[tap]
        return y if bias is None else y + bias

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        def vector(length: int) -> Tensor:
            return Tensor.from_floats("w", seeded("F32", (1, length)).floats()[0] * 16)

        yield Case(cls(0, vector(4 * 288), 4, vector(288)), (288,))
        yield Case(cls(0, vector(4 * 64), 4), (64,))
        yield Case(cls(0, vector(3 * 96), 3, silu=False), (96,))


@dataclass(frozen=True)
class Scan(Recurrence):
    """The gated delta rule, or without its correction Mamba-2: see `recurrence.scan_step`.

    Inputs: a row of all queries, all keys and all values; each head's decay; each head's beta.
    The result is `read * scale`, plus `skip * value` if there is a skip.
    """

    heads: int
    key_heads: int  # Queries have as many.
    key_size: int
    value_size: int
    # The delta rule's: it scales queries and keys to unit length with this, and writes only what
    # the state does not yet predict. Mamba-2 has None.
    epsilon: float | None
    scale: float = 1.0
    tiled: bool = False  # See `key_head`.
    skip: Tensor | None = None  # One factor for each head.

    @property
    def key_head(self) -> Integers:
        """For each head, whose query and key it takes."""
        heads = np.arange(self.heads)
        return heads % self.key_heads if self.tiled else heads // (self.heads // self.key_heads)

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return () if self.skip is None else (self.skip,)

    @property
    def state(self) -> Recurrent:
        return Recurrent(self.index, self.heads * self.value_size * self.key_size)

    def width(self, *inputs: int) -> int:
        keys, values = self.key_heads * self.key_size, self.heads * self.value_size
        whole_blocks(self.key_size, values)
        require(self.key_size <= MAX_KEY_SIZE, f"a key holds at most {MAX_KEY_SIZE} values")
        require(self.value_size % 16 == 0, "a head's values must be a multiple of 16")
        require(self.heads % self.key_heads == 0, "the key heads must divide the heads")
        require(not self.skip or self.skip.columns == self.heads, "each head has one skip")
        require(inputs == (2 * keys + values, self.heads, self.heads), "it takes whole heads")
        return values

    def ideal(self, state: Floats, x: Floats, /, *others: Floats) -> Floats:
        q, k, v = self._split(x)
        if self.epsilon is not None:
            q, k = (y / np.sqrt(np.square(y).sum(-1, keepdims=True) + self.epsilon) for y in (q, k))
        state, reads = state.reshape(self.heads, self.value_size, -1), np.empty_like(v)
        for token, (decay, beta) in enumerate(zip(*others, strict=True)):
            state *= decay[:, None, None]
            update = v[token, ..., None]
            if self.epsilon is not None:
                update = update - state @ k[token, ..., None]
            state += beta[:, None, None] * update * k[token, :, None]
            reads[token] = (state @ q[token, ..., None])[..., 0]
        y = reads * self.scale + (self.skip.floats()[:, None] * v if self.skip else 0)
        return y.reshape(len(x), -1)

    def exact(self, state: Floats, x: Floats, /, *others: Floats) -> Floats:
        q, k, v = self._split(x)
        if self.epsilon is not None:
            q, k = recurrence.unit_length(q, self.epsilon), recurrence.unit_length(k, self.epsilon)
        state, corrects = state.reshape(self.heads, self.value_size, -1), self.epsilon is not None
        tokens = zip(q, k, v, others[0], others[1], strict=True)
        y = np.stack([recurrence.scan_step(state, *token, corrects) for token in tokens])
        y = y * f32(self.scale)
        if self.skip:
            y = y + flush(self.skip.floats())[:, None] * v
        return y.reshape(len(x), -1)

    def _split(self, x: Floats) -> tuple[Floats, Floats, Floats]:
        """Each head's query, key and value: [tokens, heads, size]."""
        keys = self.key_heads * self.key_size
        q, k = x[:, : 2 * keys].reshape(len(x), 2, self.key_heads, -1).swapaxes(0, 1)
        v = x[:, 2 * keys :].reshape(len(x), self.heads, -1)
        return q[:, self.key_head], k[:, self.key_head], v

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        def case(op: Scan, sharpness: float = 1) -> Case:
            # From heads that forget nothing to heads that forget all within a few tokens.
            rates = Tensor.from_floats("rates", -(2.0 ** np.linspace(-12, 4, op.heads).round()))
            decay = Decay(Tensor.from_floats("bias", np.linspace(-1, 1, op.heads)), rates)
            # A sharp beta is often 0, and then the state only decays, down to nothing.
            beta = Case(Sigmoid(), (Case(Scale(sharpness), (op.heads,)),))
            row = 2 * op.key_heads * op.key_size + op.heads * op.value_size
            return Case(op, (row, Case(decay, (op.heads,)), beta))

        skip = Tensor.from_floats("skip", np.linspace(-1, 2, 6))
        yield case(cls(0, 4, 2, 32, 32, 1e-6, 32**-0.5, tiled=True))
        yield case(cls(0, 4, 2, 128, 128, 1e-6, 128**-0.5), sharpness=1000)
        yield case(cls(0, 6, 2, 128, 80, None, skip=skip))
        yield case(cls(0, 6, 1, 96, 16, None, skip=skip), sharpness=1000)
        yield case(cls(0, 2, 2, 256, 64, 1e-5, tiled=True))
