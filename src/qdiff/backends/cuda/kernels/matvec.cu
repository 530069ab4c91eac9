// Decode's matrix product under `exact`, with the norm and rounding before it and the gate or
// residual after it. It is bound by memory.
//
// A thread block owns 32 rows, a warp one chunk of them at a time, and a lane one row. The chunks'
// sums meet in shared memory, where one warp adds them in order.
#include "products.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr u32 CHUNKS = (COLUMNS + 255) / 256;
constexpr u32 TASKS = GATED ? 2 * CHUNKS : CHUNKS;  // A gate takes the same rows of two matrices.

// ROUTED is LATE if the routes may be the previous kernel's result. Such a kernel holds the next
// one back until it has them, so that one can fetch its experts' weights early, as others do.
constexpr int LATE = 2;

struct Shared {
  Octet activations[CHUNKS];
  float sums[TASKS][32];
};

template <class F>
DEVICE float add_block(float sum, const Block& weights, const Octet& x, u32 b) {
  const Scales scales = x.scales[b];
  int high[2] = {0, 0}, low[2] = {0, 0};
  UNROLL (t, 4) {
    const uint4 codes = x.codes[b][t];
    const int front = weights.codes[t], back = weights.codes[4 + t], last = F::GROUPS - 1;
    high[0] = __dp4a(front, int(codes.x), high[0]);
    low[0] = __dp4a(front, int(codes.z), low[0]);
    high[last] = __dp4a(back, int(codes.y), high[last]);
    low[last] = __dp4a(back, int(codes.w), low[last]);
  }
  UNROLL (group, F::GROUPS) {
    sum += float(256 * high[group] + low[group]) * (weights.scale[group] * scales.scale);
    if (F::MINIMUMS) sum -= weights.minimum[group] * scales.total<F>(group);
  }
  return sum;
}

template <class F>
DEVICE void multiply(Matrix matrix, Matrix up, const float* x, Norm norm, const float* residual,
                     Routes routes, int* failed) {
  Shared& shared = *(Shared*)dynamic_shared;
  const u32 token = blockIdx.x, band = blockIdx.y - matrix.first_block, row = 32 * band + lane();
  const auto tile = [&](u32 task) {
    const u8* weights = GATED && task >= CHUNKS ? up.weights : matrix.weights;
    return weights + u64(band * CHUNKS + task % CHUNKS) * F::TILE_BYTES;
  };
  Packed packed[8];
  const auto fetch = [&](u32 task, u32 first) {
    UNROLL (b, 8) packed[b] = F::fetch({tile(task), lane()}, first + b);
  };
  const auto look_ahead = [&](u32 task) {
    if (task < TASKS) prefetch(tile(task), F::TILE_BYTES);
  };

  // No kernel writes weights, so they travel while the previous one still runs.
  if (ROUTED == LATE) await_previous_kernel();
  release_next_kernel();
  if (ROUTED) {
    const u32 expert = routes.expert(token);
    matrix.go_to_expert<F>(expert, CHUNKS), up.go_to_expert<F>(expert, CHUNKS);
  }
  fetch(min(warp(), TASKS - 1), 0);
  look_ahead(warp() + WARPS);
  if (NORMED && blockIdx.y == 0 && warp() == 0) prefetch(norm.weight, 4 * COLUMNS);
  const float bias = matrix.bias_of(row), up_bias = GATED ? up.bias_of(row) : 0.0f;
  await_previous_kernel();

  const u64 at = u64(token) * matrix.rows + row;
  const bool writes = warp() == 0 && row < matrix.rows;
  const float other = !GATED && residual && writes ? residual[at] : 0.0f;
  const auto store = [&](u32 block, u32 t, uint4 codes, Scales scales) {
    Octet& octet = shared.activations[block / 8];
    octet.codes[block % 8][t] = codes;
    // Totals that the format does not read need not be summed.
    if (!F::MINIMUMS) scales.sum = 0;
    if (!F::MINIMUMS || F::GROUPS == 1) scales.front_sum = scales.back_sum = 0;
    if (t == 0) octet.scales[block % 8] = scales;
  };
  const float* input = x + u64(routes.input_row(token)) * COLUMNS;
  round_row<COLUMNS, NORMED, THREADS>(input, norm, failed, store);
  __syncthreads();

#pragma unroll 1
  for (u32 task = warp(); task < TASKS; task += WARPS) {
    look_ahead(task + 2 * WARPS);
    const Octet& activations = shared.activations[task % CHUNKS];
    float sum = 0;
    UNROLL (b, 8 * F::PARTS) {
      if (b == 8) fetch(task, 8);
      sum = add_block<F>(sum, F::unpack(packed[b % 8], b), activations, b / F::PARTS);
    }
    shared.sums[task][lane()] = sum;
    if (task + WARPS < TASKS) fetch(task + WARPS, 0);
  }
  __syncthreads();

  if (!writes) return;
  const auto total = [&](u32 first) {
    float sum = 0;
#pragma unroll 16
    for (u32 i = 0; i < CHUNKS; i++) sum += shared.sums[first + i][lane()];
    return sum;
  };
  const float y = flush(total(0) + bias);
  const float second = GATED ? flush(total(TASKS - CHUNKS) + up_bias) : other;
  matrix.out[at] = flush(ending(y, second));
}

// The grid is tokens by bands of 32 rows, so that a batch finds the weights in L2.
KERNEL(THREADS, 16 / WARPS)
matvec(Matrices matrices, const float* x, Norm norm, const float* residual, Routes routes,
       int* failed) {
  const Matrix matrix = GATED ? matrices.first : matrices.of(blockIdx.y);
  if (SAME<FIRST, OTHERS> || blockIdx.y < matrices.second.first_block)
    multiply<FIRST>(matrix, matrices.second, x, norm, residual, routes, failed);
  else
    multiply<OTHERS>(matrix, matrices.second, x, norm, residual, routes, failed);
}
