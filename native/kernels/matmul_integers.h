// Products with integer activations, in `exact`'s order of sums. The 8-bit presets run the same
// code on narrower codes.
#pragma once

#include "panel.h"

namespace qdiff::QDIFF_ISA {

constexpr int kFewTokens = 2;  // So few do not repay unpacking the weights.

// How a group's integer sum is made: from pairs of 16-bit integers, or from bytes, with one plane
// of activations or two. Formats that agree on all this share their prefill kernel.
template <int Group, int Parts, bool Minimums, int Planes, int Run, int Zero>
struct Dot {
  static constexpr int group = Group, parts = Parts, planes = Planes, run = Run, zero = Zero;
  static constexpr bool minimums = Minimums, pairs = Planes == 0, squares = false;
  static constexpr int steps = Group / (pairs ? 2 : 4);  // Vectors of codes in a group.
};

template <class F, int Zero>
using PairDot = Dot<F::group, F::parts, F::minimums, 0, 0, Zero>;

// A signed instruction needs the zero point taken out of 8-bit codes first.
template <class F>
constexpr bool kCentresBytes = kSignedCodes&& F::bits == 8;

template <class F, int Planes>
using ByteDot =
    Dot<F::group, F::parts, F::minimums, Planes, byte_run(F::bits), kCentresBytes<F> ? 0 : F::zero>;

// Vector `step` of a group, as `D` multiplies it.
template <class F, class D, class Quads>
INLINE Words operand(const Quads& quads, int step) {
  const Words codes = quads(D::pairs ? step / 2 : step);
  if constexpr (D::squares) {
    return D::operand(quads, step, F::zero);
  } else if constexpr (D::pairs) {
    const Shorts pair = step % 2 ? Shorts(codes) >> 8 : Shorts(codes) & 0xFF;
    return Words(pair - uint16_t(F::zero - D::zero));
  } else {
    return kCentresBytes<F> ? codes ^ 0x80808080 : codes;
  }
}

// One group's exact sums for T tokens and V vectors of rows. They stay under 128 * 32639 * 32.
template <class D, int T, int V, class Operand>
INLINE void sum_group(Operand operand, Quantized x, int column, Words (&sums)[T][V]) {
  Words codes[V];
  if constexpr (D::pairs) {
    UNROLL for (int step = 0; step < D::steps; step++) {
      UNROLL for (int v = 0; v < V; v++) codes[v] = pinned(operand(step, v));
      UNROLL for (int t = 0; t < T; t++) {
        const Words pair = splat_word(x.pairs[t].codes + column + 2 * step);
        UNROLL for (int v = 0; v < V; v++) sums[t][v] = pair_dot(sums[t][v], codes[v], pair);
      }
    }
  } else {
    constexpr int run = D::run < D::steps ? D::run : D::steps;
    UNROLL for (int first = 0; first < D::steps; first += run) {
      Ints low[T][V] = {}, high[T][V] = {};
      UNROLL for (int step = first; step < first + run; step++) {
        UNROLL for (int v = 0; v < V; v++) codes[v] = pinned(operand(step, v));
        UNROLL for (int t = 0; t < T; t++) {
          UNROLL for (int v = 0; v < V; v++) {
            low[t][v] = byte_dot(low[t][v], codes[v], x.bytes[t].low + column, step);
            if (D::planes == 1) continue;
            high[t][v] = byte_dot(high[t][v], codes[v], x.bytes[t].high + column, step);
          }
        }
      }
      UNROLL for (int t = 0; t < T; t++) {
        UNROLL for (int v = 0; v < V; v++) {
          sums[t][v] += widen(low[t][v], 1);
          if (D::planes == 2) sums[t][v] += widen(high[t][v], 256);
        }
      }
    }
  }
}

// Adds group `g` of a chunk to that chunk's sums: the inner loop of `exact.matmul`.
template <class D, int T, int V, class Operand>
INLINE void add_group(Operand operand, const Floats* scales, const Floats* minimums, Quantized x,
                      int g, Floats (&chunk)[T][V]) {
  const int index = g / D::parts, column = index * D::group;
  Words sums[T][V] = {};
  if constexpr (D::squares) {
    D::sum(operand, x, column, sums);
  } else {
    sum_group<D>(operand, x, column, sums);
  }
  UNROLL for (int t = 0; t < T; t++) {
    const ChunkScales& of = x.scales[t];
    const Floats scale = splat(of.scales[column / 32]);
    const Floats total = splat((D::group == 32 ? of.totals32 : of.totals16)[index]);
    const Words sum = splat_word((D::group == 32 ? of.sums32 : of.sums16) + index);
    const Words offset = D::zero ? pinned(sum) * D::zero : Words{};
    UNROLL for (int v = 0; v < V; v++) {
      chunk[t][v] += to_floats(sums[t][v] - offset) * (scales[v] * scale);
      if (D::minimums) chunk[t][v] -= minimums[v] * total;
    }
  }
}

// One chunk of a tile for one token, with the weights decoded in registers.
template <class F, class D, auto fetch>
INLINE Floats multiply_chunk(const uint8_t* at, int blocks, Quantized x) {
  constexpr int kGroups = F::weights / F::group * F::parts;
  constexpr int kGroupBytes = kTileBlockBytes<F> / kGroups;
  asm volatile("" : "+r"(at));  // Or the scales are decoded once for all tokens, and spilled.
  Floats chunk[1][1] = {};
  for (int b = 0; b < blocks; b++, at += kTileBlockBytes<F>) {
    const typename F::B block{at};
    UNROLL for (int g = 0; g < kGroups; g++) {
      fetch(at + g * kGroupBytes, kGroupBytes);
      const Floats scale = F::scale(block, g), minimum = F::minimum(block, g);
      // Reading a word again for the next group is cheaper than the spill that keeps it.
      const uint8_t* again = at;
      asm volatile("" : "+r"(again));
      const auto quads = group_codes<F>({again}, g);
      const auto codes = [&](int step, int) INLINE_LAMBDA { return operand<F, D>(quads, step); };
      add_group<D>(codes, &scale, &minimum, x, b * kGroups + g, chunk);
      chunk[0][0] = pinned(chunk[0][0]);
    }
  }
  return chunk[0][0];
}

// Decoding. The tokens take turns at each chunk, so that the weights stream in at an even pace.
template <class F, int Planes, auto fetch = prefetch_stream>
void multiply_few(const Product& product, int panel) {
  using D = std::conditional_t<F::bits <= kByteBits, ByteDot<F, Planes>, PairDot<F, F::zero>>;
  const uint8_t* at = tile_of<F>(product, panel, 0);
  Floats totals[kFewTokens][kPanelTiles] = {};
  for (int tile = 0; tile < kPanelTiles; tile++) {
    for (int first = 0; first < product.columns; first += kChunk) {
      const int blocks =
          F::weights == kChunk ? 1 : smaller(kChunk, product.columns - first) / F::weights;
      for (int token = 0; token < product.tokens; token++) {
        totals[token][tile] +=
            multiply_chunk<F, D, fetch>(at, blocks, product.codes.at(first / kChunk, token));
      }
      at += blocks * kTileBlockBytes<F>;
    }
  }
  for (int token = 0; token < product.tokens; token++) {
    write_panel(product, panel, token, totals[token]);
  }
}

// One chunk of kRowVectors tiles, decoded once for all the tokens of a prefill.
template <class D>
struct Unpacked {
  struct Group {
    Words operands[D::steps + D::pairs][kRowVectors];  // zen.h uses the one after the pairs.
    Floats scales[kRowVectors], minimums[D::minimums ? kRowVectors : 1];
  } groups[kChunk / D::group * D::parts];
};

template <class F, class D>
void unpack(const uint8_t* at, int columns, int v, Unpacked<D>& to) {
  constexpr int kGroups = F::weights / F::group * F::parts;
  auto* group = to.groups;
  for (int column = 0; column < columns; column += F::weights, at += kTileBlockBytes<F>) {
    const typename F::B block{at};
    UNROLL for (int g = 0; g < kGroups; g++, group++) {
      const auto quads = group_codes<F>(block, g);
      UNROLL for (int step = 0; step < D::steps; step++) {
        group->operands[step][v] = operand<F, D>(quads, step);
      }
      group->scales[v] = F::scale(block, g);
      if constexpr (D::minimums) group->minimums[v] = F::minimum(block, g);
    }
  }
}

// Fetches a strip's next chunk, a little for each group that is multiplied. In one burst it would
// stall the core, and then leave the memory idle.
struct Lookahead {
  const uint8_t* next;
  size_t tile_stride, step;

  // As many lines each time, so that the branch is predicted. Some are fetched twice.
  INLINE void advance() {
    for (size_t i = 0; i < step; i += 64) {
      UNROLL for (int v = 0; v < kRowVectors; v++) prefetch(next + v * tile_stride + i, 1);
    }
    next += step;
  }
};

// Fetches group `g`'s share of T tokens' chunks. A long step's activations overflow the
// second-level cache, and the hardware does not follow reads that hop between tokens.
template <class D, int T>
INLINE void fetch_tokens(Quantized x, int g) {
  const auto fetch = [&](const auto* chunks) INLINE_LAMBDA {
    constexpr int kBytes = T * sizeof *chunks * D::group / (kChunk * D::parts);
    const uint8_t* from = reinterpret_cast<const uint8_t*>(chunks) + g * kBytes;
    prefetch<3>(from, kBytes);
  };
  D::pairs ? fetch(x.pairs) : fetch(x.bytes);
  fetch(x.scales);
}

// Whether `D` goes through a chunk's groups in its own way.
template <class D>
constexpr bool kAddsGroups = false;

template <class D>
constexpr int kTokensAtOnce = kIntegerTokens;

template <class D, int T, class Held>
INLINE void multiply_unpacked(const Unpacked<Held>& weights, int groups, Quantized x,
                              Floats* totals, Lookahead& ahead) {
  Floats chunk[T][kRowVectors] = {};
  if constexpr (kAddsGroups<D>) {
    D::add_groups(weights, groups, x, chunk, ahead);
  } else {
    for (int g = 0; g < groups; g++) {
      ahead.advance();
      fetch_tokens<D, T>(x.at(0, T), g);
      const auto& group = weights.groups[g];
      const auto codes = [&](int step, int v) INLINE_LAMBDA { return group.operands[step][v]; };
      add_group<D>(codes, group.scales, group.minimums, x, g, chunk);
    }
  }
  UNROLL for (int t = 0; t < T; t++) {
    UNROLL for (int v = 0; v < kRowVectors; v++) totals[t * kPanelTiles + v] += chunk[t][v];
  }
}

template <class D>
using Unpacker = void (*)(const uint8_t*, int, int, Unpacked<D>&);

// Prefill. A chunk of the panel stays in the first-level cache while the tokens stream past it.
// It is unpacked as `Held` multiplies it, and any other `D` then completes it.
template <class D, class Held = D>
void multiply_tokens(const Product& product, int panel, size_t tile_stride, int chunk_bytes,
                     Unpacker<Held> unpack) {
  constexpr int kStrips = kPanelTiles / kRowVectors, kTokens = kTokensAtOnce<D>;
  Unpacked<Held> strips[kStrips];
  Floats totals[kStepTokens][kPanelTiles];
  __builtin_memset(totals, 0, product.tokens * sizeof totals[0]);
  const uint8_t *tiles = product.weights + panel * kPanelTiles * tile_stride, *at = tiles;
  for (int first = 0; first < product.columns; first += kChunk, at += chunk_bytes) {
    const int columns = smaller(kChunk, product.columns - first);
    const int groups = columns / D::group * D::parts;
    for (int tile = 0; tile < kPanelTiles; tile++) {
      unpack(at + tile * tile_stride, columns, tile % kRowVectors, strips[tile / kRowVectors]);
    }
    if constexpr (!std::is_same_v<D, Held>) {
      for (auto& strip : strips) D::complete(strip, groups);
    }
    const bool is_last = first + kChunk >= product.columns;
    const uint8_t* next = is_last ? tiles + kPanelTiles * tile_stride : at + chunk_bytes;
    const size_t step = ceil_div(chunk_bytes, groups * ceil_div(product.tokens, kTokens));
    Lookahead aheads[kStrips];
    for (int strip = 0; strip < kStrips; strip++) {
      aheads[strip] = {next + strip * kRowVectors * tile_stride, tile_stride, step};
    }
    int token = 0;
    const auto take = [&](auto count) INLINE_LAMBDA {
      for (; token + count <= product.tokens; token += count) {
        const Quantized x = product.codes.at(first / kChunk, token);
        for (int strip = 0; strip < kStrips; strip++) {
          multiply_unpacked<D, decltype(count)::value>(
              strips[strip], groups, x, totals[token] + strip * kRowVectors, aheads[strip]);
        }
      }
    };
    take(std::integral_constant<int, kTokens>());
    if constexpr (kTokens > 4) take(std::integral_constant<int, 4>());
    if constexpr (kTokens > 3) take(std::integral_constant<int, 3>());
    if constexpr (kTokens > 2) take(std::integral_constant<int, 2>());
    take(std::integral_constant<int, 1>());
  }
  for (int token = 0; token < product.tokens; token++) {
    write_panel(product, panel, token, totals[token]);
  }
}

template <class F, int Planes>
void multiply_planes(const Product& product, int panel) {
  if (product.tokens <= kFewTokens) {
    multiply_few<F, Planes>(product, panel);
  } else {
#ifdef QDIFF_SQUARES
    using Squares = SquareDot<F::group, F::parts, F::minimums>;
    using D = std::conditional_t<Planes == 2, Squares, ByteDot<F, Planes>>;
#else
    constexpr bool kBytes = F::bits <= kByteBits && (Planes == 1 || !kPrefersPairs);
    using D = std::conditional_t<kBytes, ByteDot<F, Planes>, PairDot<F, 0>>;
#endif
    multiply_tokens<D>(product, panel, tile_bytes<F>(product.columns), tile_bytes<F>(kChunk),
                       unpack<F, D>);
  }
}

template <class F>
void multiply_integers(const Product& product, int panel) {
  (product.wide ? multiply_planes<F, 2> : multiply_planes<F, 1>)(product, panel);
}

}  // namespace qdiff::QDIFF_ISA
