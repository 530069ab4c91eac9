// What the matrix products share: their arguments, and the rounding of activations.
#pragma once

#include "experts.cuh"
#include "formats.cuh"

struct Matrix {
  const u8* weights;
  const float* bias;  // Or null.
  float* out;         // [tokens, rows]
  u32 rows;
  u32 first_block;  // The first of the grid's thread blocks that work on this matrix.

  DEVICE float bias_of(u32 row) const { return bias && row < rows ? bias[row] : 0.0f; }

  // With ROUTED, `rows` are one expert's, in whole tiles.
  template <class F>
  DEVICE void go_to_expert(u32 expert, u32 chunks) {
    weights += u64(expert) * (rows / 32) * chunks * F::TILE_BYTES;
    if (bias) bias += expert * rows;
  }
};

// One launch multiplies up to four matrices by the same input. Only the first may differ in
// format from the others.
struct Matrices {
  Matrix first, second, third, fourth;

  DEVICE Matrix of(u32 block) const {
    if (block >= fourth.first_block) return fourth;
    return block >= third.first_block ? third : block >= second.first_block ? second : first;
  }
};

// The pointwise function that a launch ends with: if GATED of two products, else of one and a
// residual.
#ifdef ENDING
DEVICE float ending(float x0, float x1) { ENDING }
#endif

template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

// Of a rounded block. A sum is that of the codes, times the scale. The weights' scale comes first
// and this one second, so that they meet from different banks of registers; see tensor_cores.cuh.
struct alignas(16) Scales {
  float sum, scale, front_sum, back_sum;

  // The weights' minimum is multiplied by this.
  template <class F>
  DEVICE float total(int group) const {
    return F::GROUPS == 1 ? sum : group ? back_sum : front_sum;
  }
};

// Eight rounded blocks of activations: one token's chunk, or one block of eight tokens.
struct Octet {
  // For t from 0 to 3: the high bytes of codes 4t.. and 16 + 4t.., then their low bytes. Eight
  // tokens have theirs as `halves`: by the token's parity, then its pair, then high and low.
  union {
    uint4 codes[8][4];
    uint2 halves[2][8][4];
  };
  Scales scales[8];
};

// A thread block rounds one token's row, after the norm if NORMED. Blocks that pad the last chunk
// are zero. `store(block, t, codes, scales)` is called by four lanes for each block.
template <int COLUMNS_, bool NORMED_, int THREADS_, class Store>
DEVICE void round_row(const float* x, Norm norm, int* failed, Store store) {
  constexpr u32 BLOCKS = (COLUMNS_ + 255) / 256 * 8, STRIDE = THREADS_ / 4;
  constexpr u32 TURNS = (BLOCKS + STRIDE - 1) / STRIDE;
  constexpr u32 BATCH = NORMED_ || TURNS == 1 ? 1 : 2;  // Blocks whose loads fly together.
  const u32 t = threadIdx.x % 4;
  const auto load = [&](const float* row, u32 block, float(&values)[8]) {
    UNROLL (half, 2) {
      float4 four = {0, 0, 0, 0};
      if (block < COLUMNS_ / 32) four = ((const float4*)row)[8 * block + 4 * half + t];
      values[4 * half] = four.x, values[4 * half + 1] = four.y;
      values[4 * half + 2] = four.z, values[4 * half + 3] = four.w;
    }
  };

  float factor = 1;
  for (u32 turn = 0; turn < TURNS; turn += BATCH) {
    const u32 first = turn * STRIDE + threadIdx.x / 4;
    float values[BATCH][8], weights[8];
    UNROLL (i, BATCH) load(x, first + i * STRIDE, values[i]);
    if (NORMED_) {
      load(norm.weight, first, weights);
      if (turn == 0) factor = norm.factor(row_squares<THREADS_>(x, COLUMNS_), COLUMNS_, failed);
      UNROLL (j, 8) values[0][j] = flush(values[0][j] * factor * weights[j]);
    }
    UNROLL (i, BATCH) {
      const u32 block = first + i * STRIDE;
      if (block >= BLOCKS) break;  // A warp holds a whole chunk, so it leaves as one.
      u32 largest = 0, biased[8];
      UNROLL (j, 8) largest = max(largest, magnitude(values[i][j]));
      const float bound = __uint_as_float(max_over<4>(largest));
      require_finite(bound, failed);
      const Rounding rounding(bound);
      int sums[2] = {0, 0};
      UNROLL (j, 8) {
        biased[j] = rounding.biased(values[i][j]);
        sums[j / 4] += Rounding::code(biased[j]);
      }
      const Bytes a(biased[0], biased[1], biased[2], biased[3]);
      const Bytes b(biased[4], biased[5], biased[6], biased[7]);
      const int front = sum_over<4>(sums[0]), back = sum_over<4>(sums[1]);
      const float scale = rounding.scale;
      store(block, t, uint4{a.high, b.high, a.low, b.low},
            Scales{float(front + back) * scale, scale, float(front) * scale, float(back) * scale});
    }
  }
}
