// A panel: the kPanelRows rows of a matrix that one task multiplies, as a run of tiles.
#pragma once

#include "grid_formats.h"

namespace qdiff::QDIFF_ISA {

constexpr int kPanelTiles = kPanelRows / kLanes;

template <class F>
constexpr int kTileBlockBytes = F::bytes* kLanes;

template <class F>
INLINE size_t tile_bytes(int columns) {
  return size_t(columns / F::weights) * kTileBlockBytes<F>;
}

template <class F>
INLINE const uint8_t* tile_of(const Product& product, int panel, int tile) {
  return product.weights + size_t(panel * kPanelTiles + tile) * tile_bytes<F>(product.columns);
}

// `panel` starts as zeros, so rows past `count` have a scale of zero.
template <class F>
void pack(const uint8_t* rows, int count, int columns, uint8_t* panel) {
  const int blocks = columns / F::weights;
  for (int row = 0; row < count; row++) {
    uint8_t* to = panel + row / kLanes * tile_bytes<F>(columns);
    const int lane = row % kLanes;
    for (int block = 0; block < blocks; block++, rows += F::file_bytes, to += kTileBlockBytes<F>) {
      uint32_t words[F::words + 1] = {};  // Never empty.
      uint16_t halves[F::halves + 2];
      if constexpr (F::recodes) {
        store(halves, F::recode(rows, words));
      } else {
        __builtin_memcpy(halves, F::halves_last ? rows + 4 * F::words : rows, 2 * F::halves);
        __builtin_memcpy(words, F::halves_last ? rows : rows + 2 * F::halves, 4 * F::words);
      }
      for (int i = 0; i < F::halves; i++) store(to + 2 * (i * kLanes + lane), halves[i]);
      for (int i = 0; i < F::words; i++) {
        store(to + 2 * F::halves * kLanes + 4 * (i * kLanes + lane), F::prepare(i, words));
      }
      if constexpr (F::bytes % 2) to[(F::bytes - 1) * kLanes + lane] = uint8_t(halves[0]);
    }
  }
}

// The codes of group `g`, as a function of a quad's place in it.
template <class F>
INLINE auto group_codes(typename F::B block, int g) {
  if constexpr (F::grid_bytes != 0) {
    return F::quads(block, g);
  } else {
    return [=](int q) INLINE_LAMBDA { return F::codes(block, g * F::group / 4 + q); };
  }
}

// By default into the second-level cache, which can wait on more lines at once than the first.
// A locality of 3 is the first, and 0 is non-temporal.
template <int Locality = 2>
INLINE void prefetch(const uint8_t* from, int bytes) {
  UNROLL for (int i = 0; i < bytes; i += 64) __builtin_prefetch(from + i, 0, Locality);
}

// For a stream that is read once: far enough into it to cover the memory's latency.
INLINE void prefetch_stream(const uint8_t* at, int bytes) { prefetch(at + 6144, bytes); }

// Writes one token's results for a panel, with their bias.
INLINE void write_panel(const Product& product, int panel, int token, const Floats* totals) {
  const int first = panel * kPanelRows, count = smaller(kPanelRows, product.rows - first);
  const size_t place = product.places ? product.places[token] : token;
  float* out = product.out + place * product.rows + first;
  Floats results[kPanelTiles];
  UNROLL for (int tile = 0; tile < kPanelTiles; tile++) {
    Floats total = totals[tile];
    if (product.bias) total += load<Floats>(product.bias + first + tile * kLanes);
    results[tile] = flush(total, product.floor);
  }
  if (count == kPanelRows) {
    UNROLL for (int tile = 0; tile < kPanelTiles; tile++) store(out + tile * kLanes, results[tile]);
  } else {
    __builtin_memcpy(out, results, count * sizeof(float));
  }
}

}  // namespace qdiff::QDIFF_ISA
