// The types of key/value cache. Each keeps a tile of one head as two matrices of units, keys
// [depth][kTile] and values [depth][head size], where a unit is `per_unit` steps of a dot product.
#pragma once

#include "math.h"

namespace qdiff::QDIFF_ISA {

// What one query takes from one tile, besides its mix of values.
struct Share {
  float peak, mass, scale;
};

constexpr int kTileVectors = kTile / kLanes;

template <class Element>
struct FloatCache {
  using Unit = Element;
  using Operand = float;
  using Sum = Floats;
  static constexpr int per_unit = 1, scale_bytes = 0;

  static INLINE Floats load_units(const Unit* from) {
    return sizeof(Unit) == 2 ? load_halves(from) : load<Floats>(from);
  }
  static INLINE Sum dot(Sum sum, Floats units, const Operand* x) {
    return multiply_add(units, splat(*x), sum);
  }
  static INLINE Floats floats(Sum sum) { return sum; }

  static INLINE void write(const float* key, const float* value, int size, int slot, Unit* keys,
                           Unit* values, float*, const Arithmetic&) {
    Unit narrow[kMaxHeadSize];
    const auto convert = [&](const float* from, Unit* to) {
      for (int i = 0; i < size; i += kLanes) {
        sizeof(Unit) == 2 ? store_halves(to + i, load<Floats>(from + i))
                          : store(to + i, load<Floats>(from + i));
      }
    };
    convert(key, narrow);
    convert(value, values + slot * size);
    for (int i = 0; i < size; i++) keys[i * kTile + slot] = narrow[i];
  }

  // Returns the scale of the operands that it makes.
  static INLINE float prepare_query(const float* query, int size, Operand* to, const Arithmetic&) {
    __builtin_memcpy(to, query, size * sizeof(float));
    return 1;
  }
  static INLINE Floats score_scales(float query_scale, const float*, int) {
    return splat(query_scale);
  }

  template <int R>
  static INLINE void weigh(Floats (&odds)[R][kTileVectors], const float*, Operand (&to)[R][kTile],
                           Share* shares) {
    for (int r = 0; r < R; r++) {
      Floats mass{};
      UNROLL for (int v = 0; v < kTileVectors; v++) {
        mass += odds[r][v];
        store(to[r] + v * kLanes, odds[r][v]);
      }
      shares[r].mass = sum_of(mass);
      shares[r].scale = 1;
    }
  }
};

// 16-bit integers, with a scale for each token and head: the keys' scales, then the values'.
struct ExactCache {
  using Unit = uint32_t;
  using Operand = int16_t;
  using Sum = Words;
  static constexpr int per_unit = 2, scale_bytes = 2 * kTile * sizeof(float);

  static INLINE Words load_units(const Unit* from) { return load<Words>(from); }
  static INLINE Sum dot(Sum sum, Words units, const Operand* x) {
    return pair_dot(sum, units, splat_word(x));
  }
  static INLINE Floats floats(Sum sum) { return to_floats(sum); }

  static INLINE void to_codes(const float* x, int size, float factor, Operand* to) {
    int32_t codes[kMaxHeadSize];
    for (int i = 0; i < size; i += kLanes)
      store(codes + i, round_to_ints(load<Floats>(x + i) * factor));
    for (int i = 0; i < size; i++) to[i] = Operand(codes[i]);
  }

  // `exact.round_heads`.
  static INLINE float prepare_query(const float* x, int size, Operand* to,
                                    const Arithmetic& arithmetic) {
    const float length = __builtin_sqrtf(sum_of_squares(x, size));
    require_finite(length, arithmetic);
    const float bound = larger(largest_magnitude(x, size), length * (91.0f / 128));
    const auto [factor, scale] = scaling_for(bound, kFloor);
    to_codes(x, size, factor, to);
    return scale;
  }

  static INLINE void write(const float* key, const float* value, int size, int slot, Unit* keys,
                           Unit* values, float* scales, const Arithmetic& arithmetic) {
    Operand codes[kMaxHeadSize];
    scales[slot] = prepare_query(key, size, codes, arithmetic);
    for (int i = 0; i < size / 2; i++) keys[i * kTile + slot] = load<Unit>(codes + 2 * i);

    const float bound = largest_magnitude(value, size);
    require_finite(bound, arithmetic);
    const auto [factor, scale] = scaling_for(bound, kFloor);
    scales[kTile + slot] = scale;
    Unit* row = values + slot / 2 * size;  // Shared with the neighbouring position.
    for (int i = 0; i < size; i += kLanes) {
      const Words own = Words(round_to_ints(load<Floats>(value + i) * factor));
      store(row + i, slot % 2 ? (load<Words>(row + i) & 0xFFFF) | own << 16 : own & 0xFFFF);
    }
  }

  static INLINE Floats score_scales(float query_scale, const float* scales, int slot) {
    return query_scale * load<Floats>(scales + slot);
  }

  // The middle of `exact._attend_tile`. Each pass covers all R queries, to overlap their latencies.
  template <int R>
  static INLINE void weigh(Floats (&odds)[R][kTileVectors], const float* scales,
                           Operand (&to)[R][kTile], Share* shares) {
    constexpr float kLeast = 0x1p-48f;
    float bounds[R];
    for (int r = 0; r < R; r++) {
      Words mass{};
      Floats top{};
      UNROLL for (int v = 0; v < kTileVectors; v++) {
        mass += Words(round_to_ints(odds[r][v] * 0x1p24f));
        // A masked slot may hold any scale, even a NaN from a failed step.
        odds[r][v] = larger(odds[r][v] * load<Floats>(scales + kTile + v * kLanes), Floats{});
        top = larger(top, odds[r][v]);
      }
      shares[r].mass = float(int32_t(sum_of(mass))) * 0x1p-24f;
      bounds[r] = largest_of(top);
    }
    for (int r = 0; r < R; r++) {
      const float factor = scaling_for(bounds[r], kLeast).factor;
      Words trial{};
      UNROLL for (int v = 0; v < kTileVectors; v++) trial +=
          Words(round_to_ints(odds[r][v] * factor));
      bounds[r] *= larger(1.0f, float(int32_t(sum_of(trial))) * 0x1p-16f);
    }
    for (int r = 0; r < R; r++) {
      const auto [factor, scale] = scaling_for(bounds[r], kLeast);
      to_codes(reinterpret_cast<const float*>(odds[r]), kTile, factor, to[r]);
      shares[r].scale = scale;
    }
  }
};

}  // namespace qdiff::QDIFF_ISA
