// A mixture's router. A thread block takes a token, and a thread an expert.
#include "numerics.cuh"

constexpr u32 THREADS = (EXPERTS + 31) / 32 * 32, GROUP = EXPERTS / GROUPS;

// How many of COUNT merits go before the one at `own`. Of equal ones, the first wins.
template <u32 COUNT>
DEVICE u32 rank(const float* merits, u32 own) {
  const float merit = merits[own];
  u32 before = 0;
#pragma unroll 32
  for (u32 i = 0; i < COUNT; i++) before += merits[i] > merit | (merits[i] == merit & i < own);
  return before;
}

DEVICE float sum_in_order(const float* x, u32 count) {
  float sum = x[0];
  for (u32 i = 1; i < count; i++) sum += x[i];
  return sum;
}

KERNEL(THREADS)
route(float* out, const float* logits, const float* scales, const float* bias, int* failed) {
  __shared__ alignas(16) float merits[THREADS];
  __shared__ float tops[THREADS / 32], all_odds[THREADS], chosen[USED];
  __shared__ float leaders[GROUPS][LEADERS], group_merits[GROUPS];
  const u32 own = min(threadIdx.x, EXPERTS - 1);
  const bool is_expert = threadIdx.x < EXPERTS;
  release_next_kernel();
  const float scale = scales[own], own_bias = bias ? bias[own] : 0.0f;
  await_previous_kernel();

  const float logit = logits[blockIdx.x * EXPERTS + own];
  require_finite(logit, failed);
  float odds = SIGMOID ? sigmoid(logit) : 0.0f;
  merits[threadIdx.x] = SIGMOID ? odds + own_bias : logit;
  float top = max_over<32>(logit);
  tops[warp()] = top;
  // NaNs leave some ranks to nobody. Those slots must still name an expert.
  out += blockIdx.x * 2 * USED;
  if (threadIdx.x < USED) out[threadIdx.x] = 0, out[USED + threadIdx.x] = logit;
  __syncthreads();
  if (!SIGMOID) {
    UNROLL (i, THREADS / 32) top = fmaxf(top, tops[i]);
    odds = two_to((logit - top) * LOG2_E);
  }
  all_odds[threadIdx.x] = odds;

  if (GROUPS > 1) {
    const u32 group = own / GROUP, place = rank<GROUP>(merits + group * GROUP, own % GROUP);
    if (place < LEADERS) leaders[group][place] = merits[own];
    __syncthreads();
    if (own < GROUPS) group_merits[own] = sum_in_order(leaders[own], LEADERS);
    __syncthreads();
    if (rank<GROUPS>(group_merits, group) >= GROUPS_USED) merits[own] = -infinity();
    __syncthreads();
  }

  const u32 slot = is_expert ? rank<EXPERTS>(merits, own) : USED;
  if (slot < USED) chosen[slot] = odds;
  __syncthreads();
  if (slot >= USED) return;
  if (NORMALIZES)
    odds /= sum_in_order(chosen, USED);
  else if (!SIGMOID)
    odds /= sum_in_order(all_odds, EXPERTS);
  out[slot] = own, out[USED + slot] = flush(odds * scale);
}
