// NEON with `smmla`, which multiplies two rows of eight bytes by two others: twice `sdot`'s work.
// Only prefill with 16-bit activations uses it. Their low bytes and their high bytes are one pair
// of rows, so that any number of tokens fills it.
#pragma once

#define QDIFF_SQUARES
#include "neon.h"

namespace qdiff::QDIFF_ISA {

// Nothing here reads pairs of 16-bit codes. In their place: 8 low bytes, their 8 high bytes, ...
INLINE void interleave_planes(const ChunkBytes& from, int count, ChunkPairs& to) {
  for (int i = 0; i < count; i += 8) {
    store(to.codes + i, vcombine_s8(vld1_s8(from.low + i), vld1_s8(from.high + i)));
  }
}

// As `Dot` in matmul_integers.h, but with its own operands and sums.
template <int Group, int Parts, bool Minimums>
struct SquareDot {
  static constexpr int group = Group, parts = Parts, zero = 0, steps = Group / 4;
  static constexpr bool minimums = Minimums, pairs = false, squares = true;

  // Eight signed codes of the first two rows in an even step, and of the last two in the next.
  template <class Quads>
  static INLINE Words operand(const Quads& quads, int step, uint8_t zero_point) {
    const auto first = uint32x4_t(quads(step & ~1)), second = uint32x4_t(quads(step | 1));
    const uint32x4_t rows = step % 2 ? vzip2q_u32(first, second) : vzip1q_u32(first, second);
    return Words(vsubq_u8(uint8x16_t(rows), vdupq_n_u8(zero_point)));
  }

  template <int T, int V, class Operand>
  static INLINE void sum(Operand operand, Quantized x, int column, Words (&sums)[T][V]) {
    int32x4_t squares[T][V][2] = {};  // Two rows' sums of low bytes, then of high bytes.
    UNROLL for (int step = 0; step < steps; step += 2) {
      Words codes[V][2];
      UNROLL for (int i = 0; i < 2 * V; i++) codes[i / 2][i % 2] = operand(step + i % 2, i / 2);
      UNROLL for (int t = 0; t < T; t++) {
        const auto planes = load<int8x16_t>(x.pairs[t].codes + column + 4 * step);
        UNROLL for (int i = 0; i < 2 * V; i++) {
          int32x4_t& square = squares[t][i / 2][i % 2];
          square = vmmlaq_s32(square, planes, int8x16_t(codes[i / 2][i % 2]));
        }
      }
    }
    UNROLL for (int t = 0; t < T; t++) {
      UNROLL for (int v = 0; v < V; v++) {
        const auto front = int64x2_t(squares[t][v][0]), back = int64x2_t(squares[t][v][1]);
        sums[t][v] = Words(vzip1q_s64(front, back)) + Words(vzip2q_s64(front, back)) * 256;
      }
    }
  }
};

}  // namespace qdiff::QDIFF_ISA
