// Attention under `f32`. Queries and keys come normalized and rotated.
#include "attention.cuh"

constexpr u32 WARPS = 16;

struct Entry {
  float key[HEAD_SIZE], value[HEAD_SIZE];
};

DEVICE Entry& entry_of(const Attention& a, Place place, u32 position, u32 kv_head) {
  return a.page<Entry>(place, position / 64)[position % 64 * a.kv_heads + kv_head];
}

// The grid is (key/value heads, tokens).
KERNEL(HEAD_SIZE) store_floats(Attention a) {
  release_next_kernel();
  await_previous_kernel();
  const Place place = a.places[blockIdx.y];
  if (place.pads()) return;
  Entry& entry = entry_of(a, place, place.position, blockIdx.x);
  const u64 at = (u64(blockIdx.y) * a.kv_heads + blockIdx.x) * HEAD_SIZE + threadIdx.x;
  entry.key[threadIdx.x] = a.keys.values[at];
  entry.value[threadIdx.x] = a.values[at];
}

// The grid is (heads, tokens). Each warp keeps a softmax over its share of the keys.
KERNEL(32 * WARPS) attend_floats(Attention a) {
  __shared__ float peaks[WARPS], masses[WARPS], mixes[WARPS][HEAD_SIZE];
  release_next_kernel();
  await_previous_kernel();
  const Place place = a.places[blockIdx.y];
  const u64 first = (u64(blockIdx.y) * a.heads + blockIdx.x) * HEAD_SIZE;
  if (place.pads()) {
    for (u32 i = threadIdx.x; i < HEAD_SIZE; i += 32 * WARPS) a.out[first + i] = 0;
    return;
  }

  float query[STEPS], mix[STEPS] = {}, peak = -infinity(), mass = 0;
  if (a.sinks && warp() == 0) peak = a.sinks[blockIdx.x] * LOG2_E, mass = 1;
  UNROLL (i, STEPS) query[i] = a.queries.values[first + 32 * i + lane()];
#pragma unroll 4
  for (u32 key = a.oldest_seen(place.position) + warp(); key <= place.position; key += WARPS) {
    const Entry& entry = entry_of(a, place, key, blockIdx.x / a.group());
    float dot = 0;
    UNROLL (i, STEPS) dot = fmaf(query[i], entry.key[32 * i + lane()], dot);
    const float score = capped(sum_over<32>(dot) * (a.scale * LOG2_E)),
                new_peak = fmaxf(peak, score);
    const float fade = exp2f(peak - new_peak), odds = exp2f(score - new_peak);
    peak = new_peak, mass = fmaf(mass, fade, odds);
    UNROLL (i, STEPS) mix[i] = fmaf(mix[i], fade, odds * entry.value[32 * i + lane()]);
  }
  if (lane() == 0) peaks[warp()] = peak, masses[warp()] = mass;
  UNROLL (i, STEPS) mixes[warp()][32 * i + lane()] = mix[i];
  __syncthreads();

  UNROLL (i, WARPS) peak = fmaxf(peak, peaks[i]);
  for (u32 element = threadIdx.x; element < HEAD_SIZE; element += 32 * WARPS) {
    float total_mass = 0, total_mix = 0;
    UNROLL (i, WARPS) {
      const float fade = exp2f(peaks[i] - peak);
      total_mass = fmaf(masses[i], fade, total_mass);
      total_mix = fmaf(mixes[i][element], fade, total_mix);
    }
    a.out[first + element] = total_mix / total_mass;
  }
}
