// Attention under `exact`: the integer cache, and the steps that prefill and decode share.
#pragma once

#include "attention.cuh"

constexpr float WEIGHT_FLOOR = 0x1p-48f;

// Codes are stored as a lane of the tensor cores takes them: eight high bytes, then eight low.
DEVICE void store_code(uint4& eight, u32 i, u32 biased) {
  ((u8*)&eight)[i] = biased >> 8;
  ((u8*)&eight)[8 + i] = biased ^ 0x80;
}

// One key/value head at 64 positions. The last index of each array is the lane's t.
struct Tile {
  uint4 keys[STEPS][64][4];       // Elements 32 * step + 8t, and the next seven.
  uint4 values[2][HEAD_SIZE][4];  // Keys 32 * half + 8j + 2t + i, at byte 2j + i: as scores come.
  float2 scales[64];              // Of the key, and of the value.
};

struct Query {
  uint4 codes[STEPS][4];
  float scale;
};

DEVICE Tile& tile_of(const Attention& a, Place place, u32 index, u32 kv_head) {
  return a.page<Tile>(place, index)[kv_head];
}

DEVICE float head_squares(const float (&x)[STEPS]) {
  float sums[8] = {};
  UNROLL (i, STEPS) sums[i % 8] += x[i] * x[i];
  return fold_squares(sums);
}

DEVICE float head_magnitude(const float (&x)[STEPS]) {
  u32 largest = 0;
  UNROLL (i, STEPS) largest = max(largest, magnitude(x[i]));
  return __uint_as_float(max_over<32>(largest));
}

// A warp normalizes, rotates and rounds a query or a key (`round_heads`), and returns its scale.
template <class Row>
DEVICE float round_head(const Attention& a, const Heads& heads, u32 token, u32 head, u32 count,
                        Row row) {
  const float* from = heads.values + (u64(token) * count + head) * HEAD_SIZE;
  const float* weight = heads.norm.weight;
  float x[STEPS], factor = 1;
  if (weight) {
    UNROLL (i, STEPS) x[i] = from[32 * i + lane()];
    factor = heads.norm.factor(head_squares(x), HEAD_SIZE, a.failed);
  }
  const auto value = [&](int i) { return weight ? flush(from[i] * factor * weight[i]) : from[i]; };
  if (heads.angles) {
    const float* angles = heads.angles + token * ROTATED;
    UNROLL (i, STEPS) x[i] = rotate(value, 32 * i + lane(), ROTATED, PAIRING, angles);
  } else {
    UNROLL (i, STEPS) x[i] = value(32 * i + lane());
  }
  const float largest = head_magnitude(x), length = sqrtf(head_squares(x));
  require_finite(length, a.failed);
  const Rounding rounding(fmaxf(largest, length * (91.0f / 128)));
  UNROLL (i, STEPS) store_code(row(i)[lane() / 8], lane() % 8, rounding.biased(x[i]));
  return rounding.scale;
}

DEVICE void round_query(const Attention& a, u32 token, u32 head, Query& to) {
  const float scale =
      round_head(a, a.queries, token, head, a.heads, [&](int step) { return to.codes[step]; });
  if (lane() == 0) to.scale = scale * (a.scale * LOG2_E);
}

DEVICE void store_key(const Attention& a, u32 token, u32 kv_head, Tile& tile, u32 key) {
  const float scale = round_head(a, a.keys, token, kv_head, a.kv_heads,
                                 [&](int step) { return tile.keys[step][key]; });
  if (lane() == 0) tile.scales[key].x = scale;
}

DEVICE void store_value(const Attention& a, u32 token, u32 kv_head, Tile& tile, u32 key) {
  const float* from = a.values + (u64(token) * a.kv_heads + kv_head) * HEAD_SIZE;
  float x[STEPS];
  UNROLL (i, STEPS) x[i] = from[32 * i + lane()];
  const float bound = head_magnitude(x);
  require_finite(bound, a.failed);
  const Rounding rounding(bound);
  UNROLL (i, STEPS) {
    uint4& eight = tile.values[key / 32][32 * i + lane()][key % 8 / 2];
    store_code(eight, key % 32 / 8 * 2 + key % 2, rounding.biased(x[i]));
  }
  if (lane() == 0) tile.scales[key].y = rounding.scale;
}

// `_attend_tile` up to the mix, for one query whose 64 scores lie across LANES lanes.
struct Softmax {
  float peak, mass, scale;

  // `seen(i)` and `value_scale(i)` describe the key of `scores[i]`. Returns the weights' codes.
  template <int LANES, int COUNT, class Seen, class Scale>
  DEVICE void weigh(u32 (&codes)[COUNT], float (&scores)[COUNT], bool sees_all, bool sees_any,
                    Seen seen, Scale value_scale, int* failed) {
    UNROLL (i, COUNT) scores[i] = capped(scores[i]);
    if (!sees_all)
      UNROLL (i, COUNT)
        if (!seen(i)) scores[i] = -infinity();
    float highest = -infinity(), weights[COUNT], top = 0;
    UNROLL (i, COUNT) highest = fmaxf(highest, scores[i]);
    peak = ceilf(max_over<LANES>(highest));
    if (sees_any) require_finite(peak, failed);

    // A hidden key's odds are 2^-64, which add nothing to the mass.
    int units = 0, trial = 0;
    UNROLL (i, COUNT) {
      const float odds = exp2_in_range(fmaxf(scores[i] - peak, -64.0f));
      units += __float2int_rn(odds * 0x1p24f);
      weights[i] = odds * value_scale(i);
    }
    if (!sees_all)
      UNROLL (i, COUNT)
        if (!seen(i)) weights[i] = 0;
    UNROLL (i, COUNT) top = fmaxf(top, weights[i]);
    mass = float(sum_over<LANES>(units)) * 0x1p-24f;
    top = max_over<LANES>(top);

    const Rounding first(top, WEIGHT_FLOOR);
    UNROLL (i, COUNT) trial += Rounding::code(first.biased(weights[i]));
    const float spread = fmaxf(1.0f, float(sum_over<LANES>(trial)) * 0x1p-16f);
    const Rounding second(top * spread, WEIGHT_FLOOR);
    UNROLL (i, COUNT) codes[i] = second.biased(weights[i]);
    scale = second.scale;
  }
};

// One query's tiles so far. A tile in which it sees nothing changes nothing.
struct Running {
  float peak = -infinity(), mass = 0;
  float old_factor, new_factor;

  // A sink is a first tile, of one key that has no value.
  DEVICE Running(const Attention& a, u32 head) {
    if (!a.sinks) return;
    const float score = a.sinks[head] * LOG2_E;
    require_finite(score, a.failed);
    peak = ceilf(score), mass = two_to(score - peak);
  }

  static DEVICE float shrink(float exponent) {
    const float power = __uint_as_float(__float_as_uint(exponent + (ROUNDER + 127)) << 23);
    return exponent >= -32.0f ? power : 0.0f;
  }

  DEVICE void join(const Softmax& tile) {
    const float new_peak = fmaxf(peak, tile.peak), share = shrink(tile.peak - new_peak);
    old_factor = shrink(peak - new_peak), new_factor = tile.scale * share;
    peak = new_peak;
    mass = mass * old_factor + tile.mass * share;
  }

  DEVICE float mixed(float mix, float tile_mix) const {
    return mix * old_factor + tile_mix * new_factor;
  }

  DEVICE float result(float mix) const { return flush(mix * (1.0f / mass)); }
};
