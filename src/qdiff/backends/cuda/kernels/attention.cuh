// What the attention kernels share: their arguments, and where the cache is.
#pragma once

#include "numerics.cuh"
#include "places.cuh"

// The norm and the rotation that queries or keys still need. Either may be null.
struct Heads {
  const float* values;  // [tokens, heads, HEAD_SIZE]
  const float* angles;
  Norm norm;
};

struct Attention {
  Heads queries, keys;
  const float* values;
  const float* sinks;  // Or null.
  float* out;
  const Place* places;
  int* failed;
  u64 layer;  // Where its keys and values start in a page.
  u32 heads, kv_heads, window;
  float scale;

  template <class T>
  DEVICE T* page(Place place, u32 index) const {
    return global<T>(place.pages[index] + layer);
  }
  DEVICE u32 group() const { return heads / kv_heads; }
  DEVICE u32 oldest_seen(u32 position) const { return position + 1 - min(window, position + 1); }
  DEVICE bool sees(u32 position, u32 key) const { return position - key < window; }
};

// A score, in powers of two, after the cap if there is one.
DEVICE float capped(float x0) { CAP }

constexpr int STEPS = HEAD_SIZE / 32;  // A warp holds a head with element 32i + lane in slot i.
