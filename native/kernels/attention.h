// Attention over tiles of keys, as `exact.attention` orders it, for each type of cache.
#pragma once

#include "caches.h"
#include "panel.h"
#include "pointwise.h"

namespace qdiff::QDIFF_ISA {

constexpr int kQueriesAtOnce = 4;

// 2 to a whole power that is at most 0, or zero under the floor.
INLINE float shrink(float exponent) {
  const uint32_t bits = exponent >= -32 ? uint32_t(127 + int(exponent)) << 23 : 0;
  return load<float>(&bits);
}

// One query's softmax and mix, over the tiles joined so far.
struct Running {
  float peak, mass;
  Floats mix[kMaxHeadSize / kLanes];

  INLINE void start(const AttentionShape& shape, int head) {
    peak = shape.sinks ? shape.sinks[2 * head] : -kInfinity;
    mass = shape.sinks ? shape.sinks[2 * head + 1] : 0;
    for (int i = 0; i < shape.head_size / kLanes; i++) mix[i] = Floats{};
  }

  // `share` is a mix of values, then its `Share`.
  INLINE void join(const float* share, int size) {
    const auto tile = load<Share>(share + size);
    const float top = larger(peak, tile.peak);
    const float before = shrink(peak - top), now = shrink(tile.peak - top);
    peak = top;
    mass = mass * before + tile.mass * now;
    for (int i = 0; i < size / kLanes; i++) {
      mix[i] = mix[i] * before + load<Floats>(share + i * kLanes) * (tile.scale * now);
    }
  }

  INLINE void finish(int size, float floor, float* out) const {
    for (int i = 0; i < size / kLanes; i++)
      store(out + i * kLanes, flush(mix[i] * (1 / mass), floor));
  }
};

static void join_tiles(const float* shares, int count, const AttentionShape& shape, int head,
                       float* out, const Arithmetic& arithmetic) {
  Running running;
  running.start(shape, head);
  for (int i = 0; i < count; i++) running.join(shares + i * shape.share_floats(), shape.head_size);
  running.finish(shape.head_size, arithmetic.floor, out);
}

// Scores are not flushed.
static void cap_scores(const RowCall& cap, float* scores, int count) {
  pointwise({{scores},
             {count},
             scores,
             count,
             cap.integers,
             cap.integer_count,
             cap.floats,
             {0, nullptr}});
}

template <class Cache>
struct Attention {
  using Unit = typename Cache::Unit;
  using Operand = typename Cache::Operand;
  using Sum = typename Cache::Sum;

  struct Query {
    Operand operands[kMaxHeadSize];
    float scale;
    int from, to;  // The positions that it sees.
  };

  static INLINE int matrix_units(int size) { return size * kTile / Cache::per_unit; }
  static size_t tile_bytes(int size) {
    return 2 * matrix_units(size) * sizeof(Unit) + Cache::scale_bytes;
  }

  static void store_token(uint8_t* tile, int size, int slot, const float* key, const float* value,
                          const Arithmetic& arithmetic) {
    auto* keys = reinterpret_cast<Unit*>(tile);
    Unit* values = keys + matrix_units(size);
    auto* scales = reinterpret_cast<float*>(values + matrix_units(size));
    Cache::write(key, value, size, slot, keys, values, scales, arithmetic);
  }

  // Steps [from, to) of R rows of operands, times kRowVectors vectors of a matrix's columns.
  // Meanwhile it fetches memory from `ahead` on, as fast as it reads the matrix.
  template <int R>
  static INLINE void dots(const Operand* operands, int operand_stride, const Unit* matrix,
                          int stride, int from, int to, const uint8_t*& ahead,
                          Sum (&sums)[R][kRowVectors]) {
    for (int k = from; k < to; k++, ahead += kRowVectors * kLanes * sizeof(Unit)) {
      prefetch(ahead, kRowVectors * kLanes * sizeof(Unit));
      Sum units[kRowVectors];
      UNROLL for (int v = 0; v < kRowVectors; v++) {
        units[v] = pinned(Cache::load_units(matrix + k * stride + v * kLanes));
      }
      UNROLL for (int r = 0; r < R; r++) {
        const Operand* x = operands + r * operand_stride + k * Cache::per_unit;
        UNROLL for (int v = 0; v < kRowVectors; v++) sums[r][v] =
            Cache::dot(sums[r][v], units[v], x);
      }
    }
  }

  // The shares of R queries in one tile, `stride` floats apart. The queries' positions ascend.
  template <int R>
  static void share(const Query* queries, const AttentionShape& shape, const uint8_t* tile,
                    int position, const uint8_t* ahead, float* out, size_t stride) {
    constexpr int kColumns = kRowVectors * kLanes;
    const int size = shape.head_size;
    const auto* keys = reinterpret_cast<const Unit*>(tile);
    const Unit* values = keys + matrix_units(size);
    const auto* scales = reinterpret_cast<const float*>(values + matrix_units(size));
    const int from = larger(0, queries[0].from - position);
    const int to = smaller(kTile, queries[R - 1].to - position);

    Floats odds[R][kTileVectors];
    for (int slot = 0; slot < kTile; slot += kColumns) {
      Sum sums[R][kRowVectors] = {};
      if (slot < to && slot + kColumns > from) {
        dots(queries->operands, sizeof(Query) / sizeof(Operand), keys + slot, kTile, 0,
             size / Cache::per_unit, ahead, sums);
      }
      UNROLL for (int r = 0; r < R; r++) {
        UNROLL for (int v = 0; v < kRowVectors; v++) {
          odds[r][slot / kLanes + v] =
              Cache::floats(sums[r][v]) *
              Cache::score_scales(queries[r].scale, scales, slot + v * kLanes);
        }
      }
    }

    if (shape.cap) cap_scores(*shape.cap, reinterpret_cast<float*>(odds), R * kTile);

    Share shares[R];
    const bool masks = queries[R - 1].from > position || queries[0].to < position + kTile;
    const auto mask = [&](int r, float filler) {
      auto* slots = reinterpret_cast<float*>(odds[r]);
      for (int i = 0; i < smaller(kTile, queries[r].from - position); i++) slots[i] = filler;
      for (int i = larger(0, queries[r].to - position); i < kTile; i++) slots[i] = filler;
    };
    for (int r = 0; r < R; r++) {
      if (masks) mask(r, -kInfinity);
      Floats top = odds[r][0];
      UNROLL for (int v = 1; v < kTileVectors; v++) top = larger(top, odds[r][v]);
      shares[r].peak = __builtin_ceilf(largest_of(top));
    }
    for (int r = 0; r < R; r++) {
      UNROLL for (int v = 0; v < kTileVectors; v++) odds[r][v] = exp2(odds[r][v] - shares[r].peak);
      if (masks) mask(r, 0);
    }
    Operand weights[R][kTile];
    Cache::weigh(odds, scales, weights, shares);

    for (int column = 0; column < size; column += kColumns) {
      Sum sums[R][kRowVectors] = {};
      dots(weights[0], kTile, values + column, size, from / Cache::per_unit,
           ceil_div(to, Cache::per_unit), ahead, sums);
      UNROLL for (int r = 0; r < R; r++) {
        UNROLL for (int v = 0; v < kRowVectors; v++) {
          store(out + r * stride + column + v * kLanes, Cache::floats(sums[r][v]));
        }
      }
    }
    for (int r = 0; r < R; r++) store(out + r * stride + size, shares[r]);
  }

  // Where query i's head lies in the input and the output.
  static INLINE size_t place(const Queries& all, int i) {
    const AttentionShape& shape = *all.shape;
    const int token = (all.first + i) / shape.group(), member = (all.first + i) % shape.group();
    return (size_t(token) * shape.heads + all.kv_head * shape.group() + member) * shape.head_size;
  }

  static void prepare(const Queries& all, Query* queries, const Arithmetic& arithmetic) {
    const AttentionShape& shape = *all.shape;
    if (all.count < 1) __builtin_unreachable();
    for (int i = 0; i < all.count; i++) {
      Query& query = queries[i];
      const float scale =
          Cache::prepare_query(all.in + place(all, i), shape.head_size, query.operands, arithmetic);
      const int position = all.start + (all.first + i) / shape.group();
      query.scale = scale * (shape.scale * kLog2E);
      query.from = shape.first_seen(position), query.to = position + 1;
    }
  }

  // The shares of queries [first, end) in one tile.
  static void share_tile(const Queries& all, const Query* queries, int first, int end, int tile,
                         float* out, size_t stride) {
    static constexpr decltype(&share<1>) kByCount[] = {share<1>, share<2>, share<3>, share<4>};
    const uint8_t *own = all.pages[tile] + all.offset, *next = all.pages[tile + 1] + all.offset;
    for (int i = first; i < end; i += kQueriesAtOnce) {
      // The first queries fetch the next tile.
      const uint8_t* ahead = i == first ? next : own;
      kByCount[smaller(kQueriesAtOnce, end - i) - 1](queries + i, *all.shape, own, tile * kTile,
                                                     ahead, out + i * stride, stride);
    }
  }

  static void attend(const Queries& all, const Arithmetic& arithmetic) {
    const int size = all.shape->head_size, stride = all.shape->share_floats();
    Query queries[kQueryBlock];
    Running running[kQueryBlock];
    alignas(64) float shares[kQueryBlock * (kMaxHeadSize + 16)];
    prepare(all, queries, arithmetic);
    for (int i = 0, group = all.shape->group(); i < all.count; i++) {
      running[i].start(*all.shape, all.kv_head * group + (all.first + i) % group);
    }
    for (int tile = queries[0].from / kTile; tile * kTile < queries[all.count - 1].to; tile++) {
      int first = 0, end = all.count;  // Those that see some of this tile.
      while (queries[first].to <= tile * kTile) first++;
      while (queries[end - 1].from >= (tile + 1) * kTile) end--;
      share_tile(all, queries, first, end, tile, shares, stride);
      for (int i = first; i < end; i++) running[i].join(shares + i * stride, size);
    }
    for (int i = 0; i < all.count; i++)
      running[i].finish(size, arithmetic.floor, all.out + place(all, i));
  }

  static void share_tiles(const Queries& all, int first_tile, int end_tile, int tiles,
                          float* shares, const Arithmetic& arithmetic) {
    Query queries[kQueryBlock];
    prepare(all, queries, arithmetic);
    const size_t floats = all.shape->share_floats();
    for (int tile = first_tile; tile < end_tile; tile++) {
      share_tile(all, queries, 0, all.count, tile, shares + (tile - first_tile) * floats,
                 tiles * floats);
    }
  }

  static constexpr AttentionKernels kernels() {
    return {tile_bytes, store_token, attend, share_tiles, join_tiles};
  }
};

}  // namespace qdiff::QDIFF_ISA
