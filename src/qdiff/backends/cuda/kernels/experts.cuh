// With ROUTED, a row of a product is a slot: one of the experts that a token uses.
#pragma once

#include "hardware.cuh"

#ifndef ROUTED
#define ROUTED 0
#endif

struct Routes {
  const float* values;  // For each token, its `used` experts and then their weights.
  u32 experts, used;
  u32 sharing;  // The slots that multiply one row of the input: `used`, or 1.

  // It passes L1, since matvec.cu may read it without waiting for the previous kernel.
  DEVICE u32 expert(u32 slot) const {
    return min(u32(__ldcg(values + slot / used * 2 * used + slot % used)), experts - 1);
  }
  DEVICE u32 input_row(u32 slot) const { return ROUTED ? slot / sharing : slot; }
};

constexpr u32 NONE = 0xffffffff;

// The slots in the order of their experts. Each expert's are padded to whole tiles.
struct Sorted {
  u32* experts;  // Of each tile, or NONE.
  u32* slots;    // At each place, or NONE.
  u32* places;   // Of each slot.
};
