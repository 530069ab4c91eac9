// One block of 16 rows times 8 tokens, on the integer tensor cores. hardware.cuh has the layout.
#pragma once

#include "products.cuh"

// A lane's share of 16 unpacked rows in shared memory.
struct Rows {
  uint4 codes;
  float4 scales[2];  // Each group's scale and minimum.

  Rows() = default;
  // Lanes from 16 on give the rows' second halves.
  DEVICE Rows(const uint4* halves, const float4* all_scales)
      : codes(load_operand(halves + lane() % 16)),
        scales{all_scales[lane() / 4], all_scales[lane() / 4 + 8]} {}
};

// A lane's share of an octet.
struct Activations {
  uint4 codes;
  float4 scales[2];

  Activations() = default;
  DEVICE Activations(const Octet& x)
      : codes(x.codes[lane() / 4][lane() % 4]),
        scales{x.scales[lane() % 4 * 2], x.scales[lane() % 4 * 2 + 1]} {}
};

template <class F>
DEVICE void add_products(float (&sums)[4], const Rows& rows, const Activations& x) {
  UNROLL (group, F::GROUPS) {
    const auto add = [&](int(&dots)[4], u32 front, u32 back) {
      if (F::GROUPS == 1)
        mma32(dots, rows.codes, front, back);
      else if (group == 0)
        mma16(dots, rows.codes.x, rows.codes.y, front);
      else
        mma16(dots, rows.codes.z, rows.codes.w, back);
    };
    int high[4] = {}, low[4] = {};
    add(high, x.codes.x, x.codes.y);
    add(low, x.codes.z, x.codes.w);
    UNROLL (i, 4) {
      const float4 of_row = rows.scales[i / 2], of_token = x.scales[i % 2];
      sums[i] += float(256 * high[i] + low[i]) * ((group ? of_row.z : of_row.x) * of_token.x);
      if (F::MINIMUMS) sums[i] -= (group ? of_row.w : of_row.y) * Octet::total<F>(of_token, group);
    }
  }
}
