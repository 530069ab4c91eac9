// Prefill with 16-bit activations on Intel's matrix unit. All else is AVX-512's, so this is a
// second table of formats in that copy of the kernels.
//
// One product takes a group's codes for 16 rows, and the low and the high bytes of 8 tokens. The
// vector units scale its sums while the matrix unit works on the next two groups.
#pragma once

#include "isa/amx_tiles.h"
#include "matmul_integers.h"

namespace qdiff::QDIFF_ISA {

// As `Dot` in matmul_integers.h, but with its own operands and sums.
template <int Group, int Parts, bool Minimums>
struct AmxDot {
  static constexpr int group = Group, parts = Parts, zero = 0, steps = Group / 4;
  static constexpr bool minimums = Minimums, pairs = false, squares = true;
  // Tile registers are not renamed, so even and odd groups have their own sums and tokens.
  enum { kSums = 0, kTokens = 4, kCodes = 6 };
  using Sums = Words[kRowVectors][2 * kIntegerTokens];

  static void configure() {
    TileShapes shapes;
    for (int tile = 0; tile < 8; tile++) {
      shapes.rows[tile] = tile < kCodes ? 2 * kIntegerTokens : steps;
      shapes.row_bytes[tile] = tile >= kTokens && tile < kCodes ? Group : sizeof(Words);
    }
    configure_tiles(shapes);
  }

  template <class Quads>
  static INLINE Words operand(const Quads& quads, int step, uint8_t zero_point) {
    return Words(Vector<uint8_t, sizeof(Words)>(quads(step)) - zero_point);
  }

  template <int T, int V, class Found>
  static INLINE void sum(Found found, Quantized, int, Words (&sums)[T][V]) {
    UNROLL for (int i = 0; i < T * V; i++) sums[i / V][i % V] = found(i / V, i % V);
  }

  template <int Odd>
  static INLINE void start(const Words (&codes)[steps][kRowVectors], const int8_t* planes) {
    load_tile<kTokens + Odd>(planes, kChunk);
    load_tile<kCodes>(&codes[0][0], sizeof codes[0]);
    multiply_tiles<kSums + 2 * Odd, kTokens + Odd, kCodes>();
    load_tile<kCodes + 1>(&codes[0][1], sizeof codes[0]);
    multiply_tiles<kSums + 2 * Odd + 1, kTokens + Odd, kCodes + 1>();
  }

  template <int Odd>
  static INLINE void finish(Sums& sums) {
    store_tile<kSums + 2 * Odd>(sums[0]);
    store_tile<kSums + 2 * Odd + 1>(sums[1]);
  }

  // Fewer than 8 tokens are the last of a step, and share their product with those before them.
  template <int T>
  static INLINE void add_groups(const Unpacked<AmxDot>& weights, int groups, Quantized x,
                                Floats (&chunk)[T][kRowVectors], Lookahead& ahead) {
    constexpr int kBefore = kIntegerTokens - T;
    const int8_t* planes = x.bytes[-kBefore].low;
    Sums sums[2];
    for (int g = 0; g < groups + 2; g++) {
      if (g < groups) {
        ahead.advance();
        fetch_tokens<AmxDot, T>(x.at(0, T), g);
        const auto& codes = weights.groups[g].operands;
        const int8_t* at = planes + g / Parts * Group;
        g % 2 ? start<1>(codes, at) : start<0>(codes, at);
      }
      if (g >= 2) {
        const auto found = [&](int t, int v) INLINE_LAMBDA {
          const Words* low = sums[g % 2][v] + 2 * (kBefore + t);
          return low[0] + (low[1] << 8);
        };
        const auto& done = weights.groups[g - 2];
        add_group<AmxDot>(found, done.scales, done.minimums, x, g - 2, chunk);
      }
      if (g >= 1 && g <= groups) g % 2 ? finish<0>(sums[0]) : finish<1>(sums[1]);
    }
  }
};

template <int Group, int Parts, bool Minimums>
constexpr bool kAddsGroups<AmxDot<Group, Parts, Minimums>> = true;

template <class F>
void multiply_with_amx(const Product& product, int panel) {
  if (!product.wide || product.tokens < kIntegerTokens) return multiply_integers<F>(product, panel);
  using D = AmxDot<F::group, F::parts, F::minimums>;
  D::configure();
  multiply_tokens<D>(product, panel, tile_bytes<F>(product.columns), tile_bytes<F>(kChunk),
                     unpack<F, D>);
  release_tiles();
}

}  // namespace qdiff::QDIFF_ISA
