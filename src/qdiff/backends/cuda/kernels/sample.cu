// `Sampling.choose` of numerics/sampling.py, without a sort. The grid is (slices, rows).
//
// Weights are integers, so they may be added in any order. A histogram by distance from the best
// logit shows in which bin a filter cuts, and finer ones narrow that bin down to one token.
#include "last_block.cuh"
#include "numerics.cuh"

constexpr u32 THREADS = 256, EACH = 16, SLICE = THREADS * EACH;
constexpr u32 SLICES = (VOCABULARY + SLICE - 1) / SLICE;
constexpr u32 BINS = 1024, BINS_EACH = BINS / THREADS,
              BINS_PER_OCTAVE = 30;  // Beyond, weights are 0.
static_assert(SLICES <= BINS, "`find` must take them at once");

struct Draw {
  float steepness;  // Negative for a greedy choice.
  u32 top_k;
  double top_p;
  float least;
  u64 random;

  DEVICE bool filters() const { return top_k || top_p < 1; }
};

// A token's rank: a larger logit, and then a lower id, gives a larger key.
DEVICE u64 key_of(float logit, u32 id) {
  const u32 bits = __float_as_uint(logit + 0.0f);  // Both zeros rank alike.
  return u64(bits >> 31 ? ~bits : bits | 0x80000000) << 24 | (0xffffff - id);
}
DEVICE u32 id_of(u64 key) { return 0xffffff - u32(key & 0xffffff); }
DEVICE float logit_of(u64 key) {
  const u32 bits = key >> 24;
  return __uint_as_float(bits >> 31 ? bits & 0x7fffffff : ~bits);
}
constexpr u64 NOT_FINITE = ~0ull;

// What the kernels know of a row.
struct Work {
  u32 arrivals, found;
  float best;
  u32 is_done;
  u64 last_kept, top_k_mass;  // Both are 0 while nothing is cut.
  u64 masses[BINS], counts[BINS], slices[BINS];
  u64 candidates[VOCABULARY];
};

struct Rows {
  const float* logits;
  const Draw* draws;
  Work* works;
  int* tokens;  // In the host's memory.

  DEVICE Work& work() const { return works[blockIdx.y]; }
  DEVICE float logit(u32 id) const { return logits[u64(blockIdx.y) * VOCABULARY + id]; }

  // Calls `act(logit, id)` for the tokens of this thread block's slice.
  template <class Act>
  DEVICE void for_slice(Act act) const {
    float x[EACH];
    const u32 first = blockIdx.x * SLICE + threadIdx.x;
    UNROLL (i, EACH) x[i] = logit(min(first + i * THREADS, VOCABULARY - 1));
    UNROLL (i, EACH)
      if (first + i * THREADS < VOCABULARY) act(x[i], first + i * THREADS);
  }
};

struct Weigher {
  float best, steepness;

  DEVICE float exponent(float logit) const { return flush((logit - best) * steepness); }
  DEVICE u64 weight(float logit) const { return __float2ull_rn(two_to(exponent(logit)) * 0x1p32f); }
  DEVICE u32 bin(float logit) const {
    return min(u32(-exponent(logit) * BINS_PER_OCTAVE), BINS - 1);
  }
};

template <class Op>
DEVICE u64 reduce(u64 value, Op op) {
  __shared__ u64 warps[THREADS / 32];
  __syncthreads();
  warps[warp()] = fold<32>(value, op);
  __syncthreads();
  return fold<THREADS / 32>(warps[lane() % (THREADS / 32)], op);
}
DEVICE u64 block_sum(u64 x) {
  return reduce(x, [](u64 a, u64 b) { return a + b; });
}
DEVICE u64 block_max(u64 x) {
  return reduce(x, [](u64 a, u64 b) { return max(a, b); });
}

struct Found {
  u32 index;
  u64 left;  // Of the target, after the values before it. 0 if the sum falls short.
};

// Where the running sum of `value(0)`, `value(1)`, ... first reaches `target(total)`.
template <u32 COUNT, class Value, class Target>
DEVICE Found find(Value value, Target target) {
  __shared__ u64 warps[THREADS / 32];
  __shared__ Found found;
  u64 values[COUNT], own = 0;
  UNROLL (i, COUNT) own += values[i] = value(COUNT * threadIdx.x + i);
  u64 running = own, total = 0;
  for (u32 step = 1; step < 32; step *= 2) {
    const u64 before = __shfl_up_sync(WARP, running, step);
    if (lane() >= step) running += before;
  }
  __syncthreads();
  if (lane() == 31) warps[warp()] = running, found = {0, 0};
  __syncthreads();
  running -= own;
  UNROLL (i, THREADS / 32) total += warps[i], running += i < warp() ? warps[i] : 0;
  const u64 wanted = target(total);
  UNROLL (i, COUNT) {
    if (running < wanted && wanted <= running + values[i])
      found = {COUNT * threadIdx.x + i, wanted - running};
    running += values[i];
  }
  __syncthreads();
  return found;
}

// Finds the best token. That ends the work of a greedy row, and of one that is not finite.
KERNEL(THREADS) survey(Rows rows) {
  await_previous_kernel();
  release_next_kernel();
  Work& work = rows.work();
  u64 best = 0;
  rows.for_slice([&](float logit, u32 id) {
    best = max(best, fabsf(logit) < infinity() ? key_of(logit, id) : NOT_FINITE);
  });
  best = block_max(best);
  if (threadIdx.x == 0) work.slices[blockIdx.x] = best;
  if (!is_last_block(&work.arrivals)) return;
  for (u32 i = threadIdx.x; i < SLICES; i += THREADS) best = max(best, __ldcg(work.slices + i));
  best = block_max(best);
  for (u32 i = threadIdx.x; i < BINS; i += THREADS) work.masses[i] = work.counts[i] = 0;
  if (threadIdx.x) return;
  work.best = logit_of(best), work.found = work.last_kept = work.top_k_mass = 0;
  work.is_done = best == NOT_FINITE || rows.draws[blockIdx.y].steepness < 0;
  if (work.is_done) rows.tokens[blockIdx.y] = best == NOT_FINITE ? -1 : id_of(best);
}

KERNEL(THREADS) tally(Rows rows) {
  // Shared memory adds 32 bits at a time, so a weight goes in two parts.
  __shared__ u32 highs[BINS], lows[BINS], counts[BINS];
  release_next_kernel();
  for (u32 i = threadIdx.x; i < BINS; i += THREADS) highs[i] = lows[i] = counts[i] = 0;
  await_previous_kernel();
  Work& work = rows.work();
  const Draw draw = rows.draws[blockIdx.y];
  if (work.is_done || !draw.filters()) return;
  const Weigher weigher{work.best, draw.steepness};
  __syncthreads();
  rows.for_slice([&](float logit, u32) {
    const u64 weight = weigher.weight(logit);
    const u32 bin = weigher.bin(logit);
    if (weight >> 16) atomicAdd(highs + bin, u32(weight >> 16));
    if (weight) atomicAdd(lows + bin, u32(weight & 0xffff));
    if (weight && draw.top_k) atomicAdd(counts + bin, 1);
  });
  __syncthreads();
  for (u32 i = threadIdx.x; i < BINS; i += THREADS) {
    if (const u64 mass = (u64(highs[i]) << 16) + lows[i]) atomicAdd(work.masses + i, mass);
    if (counts[i]) atomicAdd(work.counts + i, u64(counts[i]));
  }
}

// The key at which the candidates' `measure`, from the best one down, reaches `target`.
template <class Measure>
DEVICE u64 narrow_down(const u64* keys, u32 count, Measure measure, u64 target) {
  __shared__ u64 sums[BINS];
  for (u64 low = 0, high = NOT_FINITE;;) {
    const auto for_those_left = [&](auto act) {
      for (u32 i = threadIdx.x; i < count; i += THREADS)
        if (const u64 key = __ldcg(keys + i); low <= key && key <= high) act(key);
    };
    u64 top = 0, bottom = NOT_FINITE;
    for_those_left([&](u64 key) { top = max(top, key), bottom = min(bottom, key); });
    for (u32 i = threadIdx.x; i < BINS; i += THREADS) sums[i] = 0;
    high = block_max(top), low = ~block_max(~bottom);
    if (low >= high) return high;
    const int shift = max(0, 64 - __clzll(high - low) - 10);
    for_those_left([&](u64 key) { atomicAdd(sums + (high - key >> shift), measure(key)); });
    __syncthreads();
    const Found found =
        find<BINS_EACH>([&](u32 i) { return sums[i]; }, [&](u64) { return target; });
    high -= u64(found.index) << shift, target = found.left;
    low = high - min(high - low, (1ull << shift) - 1);
  }
}

// Finds the last token that top-k keeps, or else top-p.
KERNEL(THREADS) cut(Rows rows, u32 is_top_k) {
  release_next_kernel();
  await_previous_kernel();
  Work& work = rows.work();
  const Draw draw = rows.draws[blockIdx.y];
  if (work.is_done || (is_top_k ? !draw.top_k : draw.top_p == 1)) return;
  const Weigher weigher{work.best, draw.steepness};
  const u64 *measures = is_top_k ? work.counts : work.masses, kept_mass = work.top_k_mass;
  const Found bin = find<BINS_EACH>(
      [&](u32 i) { return measures[i]; },
      [&](u64 total) {
        return is_top_k ? draw.top_k
                        : u64(ceil(double(kept_mass ? kept_mass : total) * draw.top_p));
      });
  if (!bin.left) return;  // There are fewer than k.
  rows.for_slice([&](float logit, u32 id) {
    if (weigher.bin(logit) == bin.index && weigher.weight(logit))
      work.candidates[atomicAdd(&work.found, 1)] = key_of(logit, id);
  });
  if (!is_last_block(&work.arrivals)) return;

  const u32 count = __ldcg(&work.found);
  const auto measure = [&](u64 key) { return is_top_k ? 1 : weigher.weight(logit_of(key)); };
  const u64 last_kept = narrow_down(work.candidates, count, measure, bin.left);
  u64 mass = 0;
  if (is_top_k) {
    for (u32 i = threadIdx.x; i < bin.index; i += THREADS) mass += work.masses[i];
    for (u32 i = threadIdx.x; i < count; i += THREADS)
      if (const u64 key = __ldcg(work.candidates + i); key >= last_kept)
        mass += weigher.weight(logit_of(key));
    mass = block_sum(mass);
  }
  if (threadIdx.x == 0) work.last_kept = last_kept, work.top_k_mass = mass, work.found = 0;
}

// Draws among the tokens that are kept, in the order of their ids.
KERNEL(THREADS) pick(Rows rows) {
  await_previous_kernel();
  Work& work = rows.work();
  if (work.is_done) return;
  const Draw draw = rows.draws[blockIdx.y];
  const Weigher weigher{work.best, draw.steepness};
  const u64 last_kept = work.last_kept, least = draw.least;
  const auto kept = [&](float logit, u32 id) {
    const u64 weight = weigher.weight(logit);
    return id < VOCABULARY && key_of(logit, id) >= last_kept && weight >= least ? weight : 0;
  };
  u64 mass = 0;
  rows.for_slice([&](float logit, u32 id) { mass += kept(logit, id); });
  mass = block_sum(mass);
  if (threadIdx.x == 0) work.slices[blockIdx.x] = mass;
  if (!is_last_block(&work.arrivals)) return;

  const Found slice =
      find<BINS_EACH>([&](u32 i) { return i < SLICES ? __ldcg(work.slices + i) : 0; },
                      [&](u64 total) { return __umul64hi(draw.random, total) + 1; });
  const u32 first = slice.index * SLICE;
  const Found token =
      find<EACH>([&](u32 i) { return kept(rows.logit(min(first + i, VOCABULARY - 1)), first + i); },
                 [&](u64) { return slice.left; });
  if (threadIdx.x == 0) rows.tokens[blockIdx.y] = first + token.index;
}
