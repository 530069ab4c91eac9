// Products with 16-bit activations on AMD's Zen 4 and later, which multiply on only two of their
// four vector pipes. All else is AVX-512's, so this is another table in that copy of the kernels.
//
// In prefill, Winograd's inner product trades a multiply for two adds:
//   a w + b v = (a + v)(b + w) - a b - w v
// where `a b` belongs to the token alone and `w v` to the row. A code is at most 32639 and a weight
// 128, so their sums fit 16 bits. Three quads of every four go this way, which evens out the pipes.
#pragma once

#include "matmul_integers.h"
#include "rounding.h"

namespace qdiff::QDIFF_ISA {

constexpr int kCrossedTokens = 6;  // Fewer do not repay the rows' own products.

constexpr bool is_crossed(int quad) { return quad % 4 != 0; }

// As the `Dot` D, whose unpacked weights it reads, but with its own sums.
template <class D>
struct CrossedDot : D {
  static constexpr bool squares = true;

  // After a group's operands comes minus the sum of its `w v`.
  static INLINE void complete(Unpacked<D>& weights, int groups) {
    for (int g = 0; g < groups; g++) {
      auto& operands = weights.groups[g].operands;
      UNROLL for (int v = 0; v < kRowVectors; v++) {
        Words sum{};
        UNROLL for (int quad = 0; quad < D::steps / 2; quad++) {
          if (is_crossed(quad))
            sum = pair_dot(sum, operands[2 * quad][v], operands[2 * quad + 1][v]);
        }
        operands[D::steps][v] = -sum;
      }
    }
  }

  template <int T, int V, class Operand>
  static INLINE void sum(Operand operand, Quantized x, int column, Words (&sums)[T][V]) {
    const auto plus = [](Words a, Words b) INLINE_LAMBDA { return Words(Shorts(a) + Shorts(b)); };
    UNROLL for (int t = 0; t < T; t++) {
      const ChunkScales& of = x.scales[t];
      const Words own =
          splat_word((D::group == 32 ? of.crossed32 : of.crossed16) + column / D::group);
      UNROLL for (int v = 0; v < V; v++) sums[t][v] = operand(D::steps, v) - own;
    }
    UNROLL for (int quad = 0; quad < D::steps / 2; quad++) {
      Words even[V], odd[V];
      UNROLL for (int v = 0; v < V; v++) {
        even[v] = pinned(operand(2 * quad, v)), odd[v] = pinned(operand(2 * quad + 1, v));
      }
      UNROLL for (int t = 0; t < T; t++) {
        const int16_t* codes = x.pairs[t].codes + column + 4 * quad;
        const Words a = pinned(splat_word(codes)), b = pinned(splat_word(codes + 2));
        UNROLL for (int v = 0; v < V; v++) {
          Words& sum = sums[t][v];
          sum = is_crossed(quad) ? pair_dot(sum, plus(a, odd[v]), plus(b, even[v]))
                                 : pair_dot(pair_dot(sum, even[v], a), odd[v], b);
        }
      }
    }
  }
};

// The adds need registers too, and more tokens would spill their sums.
template <class D>
constexpr int kTokensAtOnce<CrossedDot<D>> = 4;

// Twice as far ahead as `prefetch_stream`, and non-temporal. Each alone gains less on a Zen 5.
INLINE void prefetch_on_zen(const uint8_t* at, int bytes) { prefetch<0>(at + 12288, bytes); }

template <class F>
void multiply_on_zen(const Product& product, int panel) {
  if (product.wide && product.tokens <= kFewTokens) {
    return multiply_few<F, 2, prefetch_on_zen>(product, panel);
  }
  if (!product.wide || product.tokens < kCrossedTokens) return multiply_integers<F>(product, panel);
  using D = PairDot<F, 0>;
  multiply_tokens<CrossedDot<D>, D>(product, panel, tile_bytes<F>(product.columns),
                                    tile_bytes<F>(kChunk), unpack<F, D>);
}

// As `quantize`, and with the sums of each group's `a b`.
static void quantize_on_zen(const float* x, int width, const Rounding& rounding, Quantized y,
                            const Arithmetic& arithmetic) {
  quantize(x, width, rounding, y, arithmetic);
  using Quads = Vector<uint64_t, kLanes / 2>;
  for (int block = 0; rounding.wide() && block < width / 32; block++) {
    const Quantized chunk = y.at(block / 8, 0);
    const auto quads = load<Quads>(chunk.pairs->codes + block % 8 * 32);
    const Words products = pair_dot(Words{}, Words(quads), Words(quads >> 32));
    uint32_t halves[2] = {};
    UNROLL for (int quad = 0; quad < 8; quad++) {
      if (is_crossed(quad)) halves[quad / 4] += products[2 * quad];
    }
    store(chunk.scales->crossed16 + block % 8 * 2, load<uint64_t>(halves));
    chunk.scales->crossed32[block % 8] = halves[0] + halves[1];
  }
}

}  // namespace qdiff::QDIFF_ISA
