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
  uint2 codes[2];
  Scales scales[2];

  Activations() = default;
  DEVICE Activations(const Octet& x)
      : codes{x.halves[0][lane() / 4][lane() % 4], x.halves[1][lane() / 4][lane() % 4]},
        scales{x.scales[lane() % 4 * 2], x.scales[lane() % 4 * 2 + 1]} {}
};

// Even and odd registers are two banks, and an operation that reads one bank twice takes twice as
// long. So a token's high and low bytes are neighbouring columns of one product, whose sums come
// out in neighbouring registers.
template <class F>
DEVICE void add_products(float (&sums)[4], const Rows& rows, const Activations& x) {
  UNROLL (group, F::GROUPS)
    UNROLL (token, 2) {
      const auto [front, back] = x.codes[token];
      int dots[4] = {};
      if (F::GROUPS == 1)
        mma32(dots, rows.codes, front, back);
      else if (group == 0)
        mma16(dots, rows.codes.x, rows.codes.y, front);
      else
        mma16(dots, rows.codes.z, rows.codes.w, back);
      UNROLL (row, 2) {
        const float4 of_row = rows.scales[row];
        const float scale = (group ? of_row.z : of_row.x) * x.scales[token].scale;
        float& sum = sums[2 * row + token];
        sum += float(256 * dots[2 * row] + dots[2 * row + 1]) * scale;
        if (F::MINIMUMS) sum -= (group ? of_row.w : of_row.y) * x.scales[token].total<F>(group);
      }
    }
}
