// Products with float activations. Weights are decoded a stretch of columns at a time.
#pragma once

#include "panel.h"

namespace qdiff::QDIFF_ISA {

constexpr int kStretch = 128;  // Columns decoded at once: 16 kB of floats, and the longest span.

// Decodes `columns` weights of a tile, from column `first` on.
template <class F>
void decode_floats(const uint8_t* tile, int first, int columns, WeightRounding rounding,
                   Floats* to) {
  for (int column = first; column < first + columns; column += F::group, to += F::group) {
    const typename F::B block{tile + column / F::weights * kTileBlockBytes<F>};
    constexpr int kGroupBytes = kTileBlockBytes<F> * F::group / F::weights;
    prefetch(tile + (column + 2 * kChunk) / F::group * kGroupBytes, kGroupBytes);
    if constexpr (F::bits == 0) {
      for (int i = 0; i < F::group; i++) to[i] = F::value(block, i);
    } else {
      const int g = column % F::weights / F::group;
      const Floats fine = F::scale(block, g);
      const Floats offset = -(fine * float(F::zero) + F::minimum(block, g));
      const bool coarsens = F::nibble_run && rounding == WeightRounding::f16_nibbles;
      const Floats coarse = coarsens ? F::scale({block.at, true}, g) : fine;
      const auto quads = group_codes<F>(block, g);
      UNROLL for (int q = 0; q < F::group / 4; q++) {
        const Words codes = quads(q);
        const Floats scale = (column + 4 * q) & F::nibble_run ? coarse : fine;
        UNROLL for (int i = 0; i < 4; i++) {
          to[4 * q + i] = multiply_add(to_floats(field(codes, 8 * i, 8)), scale, offset);
        }
      }
    }
    if (rounding != WeightRounding::none) {
      for (int i = 0; i < F::group; i++) to[i] = to_half(to[i]);
    }
  }
}

// Adds a stretch to the totals of T tokens and V tiles, which lie `stride` vectors apart.
template <int T, int V>
INLINE void multiply_stretch(const Product& product, const Floats* weights, size_t stride,
                             const float* x, int columns, Floats* totals) {
  for (int first = 0; first < columns; first += product.span) {
    Floats sums[T][V] = {};
    for (int k = first; k < smaller(columns, first + product.span); k++) {
      Floats column[V];
      UNROLL for (int v = 0; v < V; v++) column[v] = pinned(weights[v * stride + k]);
      UNROLL for (int t = 0; t < T; t++) {
        const Floats activation = splat(x[t * product.columns + k]);
        UNROLL for (int v = 0; v < V; v++) {
          sums[t][v] = multiply_add(column[v], activation, sums[t][v]);
        }
      }
    }
    UNROLL for (int t = 0; t < T; t++) {
      UNROLL for (int v = 0; v < V; v++) {
        Floats& total = totals[t * kPanelTiles + v];
        total = product.half_total ? to_half(total + sums[t][v]) : total + sums[t][v];
      }
    }
  }
}

using FloatDecoder = void (*)(const uint8_t*, int, int, WeightRounding, Floats*);

// With no decoder, the tiles are float32 and are read where they lie.
static void multiply_decoded(const Product& product, int panel, size_t tile_stride,
                             FloatDecoder decode) {
  Floats decoded[kPanelTiles][kStretch + 1];  // The odd length keeps tiles in different cache sets.
  Floats totals[kStepTokens][kPanelTiles];
  __builtin_memset(totals, 0, product.tokens * sizeof totals[0]);
  const uint8_t* tiles = product.weights + panel * kPanelTiles * tile_stride;
  const size_t stride = decode ? kStretch + 1 : product.columns;
  for (int first = 0; first < product.columns; first += kStretch) {
    const int columns = smaller(kStretch, product.columns - first);
    for (int tile = 0; decode && tile < kPanelTiles; tile++) {
      decode(tiles + tile * tile_stride, first, columns, product.weight_rounding, decoded[tile]);
    }
    const Floats* weights = decode ? decoded[0] : reinterpret_cast<const Floats*>(tiles) + first;
    const auto x = [&](int token) {
      return product.floats + size_t(token) * product.columns + first;
    };
    int token = 0;
    const auto take = [&](auto count) INLINE_LAMBDA {
      for (; token + count <= product.tokens; token += count) {
        for (int tile = 0; tile < kPanelTiles; tile += kRowVectors) {
          multiply_stretch<decltype(count)::value, kRowVectors>(
              product, weights + tile * stride, stride, x(token), columns, totals[token] + tile);
        }
      }
    };
    // One token has too few sums to hide their latency, so the last few go together too.
    take(std::integral_constant<int, kFloatTokens>());
    if constexpr (kFloatTokens > 4) take(std::integral_constant<int, 4>());
    if constexpr (kFloatTokens > 2) take(std::integral_constant<int, 2>());
    for (; token < product.tokens; token++) {
      multiply_stretch<1, kPanelTiles>(product, weights, stride, x(token), columns, totals[token]);
    }
  }
  for (int token = 0; token < product.tokens; token++) {
    write_panel(product, panel, token, totals[token]);
  }
}

template <class F>
void multiply_floats(const Product& product, int panel) {
  const bool in_place = std::is_same_v<F, F32> && product.weight_rounding == WeightRounding::none;
  multiply_decoded(product, panel, tile_bytes<F>(product.columns),
                   in_place ? nullptr : decode_floats<F>);
}

}  // namespace qdiff::QDIFF_ISA
