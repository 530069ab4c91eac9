// Prefill's matrix product under `exact`, on integer tensor cores. It is bound by the float
// operations that scale each block's dot product.
//
// A thread block owns ROWS x TOKENS results, and a warp M x N tiles of 16 rows x 8 tokens. The
// warps multiply STAGE blocks from one buffer of shared memory while the next are fetched, and
// then unpack those into the other buffer.
#include "tensor_cores.cuh"

constexpr u32 THREADS = 32 * WARPS_M * WARPS_N, ROWS = 16 * M * WARPS_M, OCTETS = N * WARPS_N;
constexpr u32 STAGES = 8 / STAGE;          // In a chunk.
constexpr int BLOCKS_UNROLLED = UNROLLED;  // A pragma expands no macro.

template <class F>
struct Stage {
  static constexpr u32 BLOCKS = STAGE * F::PARTS;
  Octet activations[STAGE][OCTETS];
  uint4 codes[BLOCKS][2][ROWS];
  float4 scales[BLOCKS][ROWS];  // Each group's scale and minimum.
};

template <class F>
DEVICE void add_stage(float (&sums)[M][N][4], const Stage<F>& stage) {
  const u32 first_row = warp() % WARPS_M * 16 * M, first_octet = warp() / WARPS_M * N;
#pragma unroll BLOCKS_UNROLLED
  for (u32 b = 0; b < stage.BLOCKS; b++) {
    Activations x[N];
    UNROLL (n, N) x[n] = Activations(stage.activations[b / F::PARTS][first_octet + n]);
    UNROLL (m, M) {
      const u32 row = first_row + 16 * m;
      const Rows rows(&stage.codes[b][lane() / 16][row], &stage.scales[b][row]);
      UNROLL (n, N) add_products<F>(sums[m][n], rows, x[n]);
    }
  }
}

template <class F>
DEVICE void multiply(Matrix matrix, Matrix up, const Octet* x, u32 tokens, u32 chunks,
                     const float* residual, Sorted sorted) {
  await_previous_kernel();
  if (ROUTED) {
    const u32 expert = sorted.experts[blockIdx.x];
    if (expert == NONE) return;
    matrix.go_to_expert<F>(expert, chunks), up.go_to_expert<F>(expert, chunks);
  }
  Stage<F>* buffers = (Stage<F>*)dynamic_shared;
  constexpr u32 EACH = Stage<F>::BLOCKS * ROWS / THREADS;  // Blocks that a thread unpacks.
  static_assert(EACH > 0 && THREADS % ROWS == 0, "the threads must share a stage evenly");
  // With a gate, the lower half of each 16 rows is `up`'s, so that a lane ends with both sides.
  const auto matrix_row = [&](u32 row) {
    row += (blockIdx.y - matrix.first_block) * ROWS;
    return GATED ? row / 16 * 8 + row % 8 : row;
  };
  const u32 own_row = threadIdx.x % ROWS, own_block = threadIdx.x / ROWS * EACH;
  const u32 source_row = min(matrix_row(own_row), matrix.rows - 1);
  const u8* tiles = (GATED && own_row & 8 ? up.weights : matrix.weights) +
                    u64(source_row / 32) * chunks * F::TILE_BYTES;
  const u32 stride = gridDim.x * OCTETS;

  Packed packed[EACH];
  const auto block_in_chunk = [&](u32 stage, u32 i) {
    return stage % STAGES * Stage<F>::BLOCKS + own_block + i;
  };
  const auto fetch = [&](u32 stage) {
    const Chunk chunk = {tiles + stage / STAGES * F::TILE_BYTES, source_row % 32};
    UNROLL (i, EACH) packed[i] = F::fetch(chunk, block_in_chunk(stage, i));
    // Each block of activations is copied by its own threads.
    constexpr u32 QUADS = OCTETS * sizeof(Octet) / 16, COPIERS = THREADS / STAGE;
    const u32 b = threadIdx.x / COPIERS, first = threadIdx.x % COPIERS;
    const Octet* from = x + u64(stage * STAGE + b) * stride + blockIdx.x * OCTETS;
    uint4* to = (uint4*)buffers[stage % 2].activations[b];
    UNROLL (i, (QUADS + COPIERS - 1) / COPIERS) {
      const u32 at = first + i * COPIERS;
      if (at < QUADS) copy_to_shared(to + at, (const uint4*)from + at);
    }
  };
  const auto publish = [&](u32 stage) {
    Stage<F>& to = buffers[stage % 2];
    UNROLL (i, EACH) {
      const Block w = F::unpack(packed[i], block_in_chunk(stage, i));
      to.codes[own_block + i][0][own_row] = {w.codes[0], w.codes[1], w.codes[2], w.codes[3]};
      to.codes[own_block + i][1][own_row] = {w.codes[4], w.codes[5], w.codes[6], w.codes[7]};
      to.scales[own_block + i][own_row] = {w.scale[0], w.minimum[0], w.scale[1], w.minimum[1]};
    }
    await_copies();
    __syncthreads();
  };

  float totals[M][N][4] = {}, sums[M][N][4] = {};
  fetch(0);
#pragma unroll 1
  for (u32 stage = 0; stage < chunks * STAGES; stage++) {
    publish(stage);
    if (stage + 1 < chunks * STAGES) fetch(stage + 1);
    add_stage<F>(sums, buffers[stage % 2]);
    if (stage % STAGES != STAGES - 1) continue;
    UNROLL (m, M)
      UNROLL (n, N)
        UNROLL (i, 4) {
          totals[m][n][i] += sums[m][n][i];
          sums[m][n][i] = 0;
        }
  }

  const u32 lane_row = warp() % WARPS_M * 16 * M + lane() / 4;
  const u32 lane_token = 8 * (blockIdx.x * OCTETS + warp() / WARPS_M * N) + lane() % 4 * 2;
  u32 out_rows[N][2];
  UNROLL (n, N)
    UNROLL (i, 2) {
      const u32 place = lane_token + 8 * n + i;
      out_rows[n][i] = ROUTED ? sorted.slots[place] : place;
    }
  const auto for_each_result = [&](auto act) {
    UNROLL (m, M)
      UNROLL (n, N)
        UNROLL (i, GATED ? 2 : 4) {
          const u32 row = matrix_row(lane_row + 16 * m + i / 2 * 8);
          const u32 token = out_rows[n][i % 2];
          if (row < matrix.rows && token < tokens)
            act(&totals[m][n][i], row, u64(token) * matrix.rows + row);
        }
  };
  // All loads come before the first store, which they could not pass.
  if (matrix.bias) for_each_result([&](float* y, u32 row, u64) { *y += matrix.bias[row]; });
  if constexpr (GATED) {
    if (up.bias) for_each_result([&](float* y, u32 row, u64) { y[2] += up.bias[row]; });
    UNROLL (m, M)
      UNROLL (n, N)
        UNROLL (i, 2) {
          float* y = &totals[m][n][i];
          *y = ending(flush(*y), flush(y[2]));
        }
  } else if (residual) {
    for_each_result([&](float* y, u32, u64 at) { *y = ending(flush(*y), residual[at]); });
  }
  for_each_result([&](float* y, u32, u64 at) { matrix.out[at] = flush(*y); });
}

KERNEL(THREADS, RESIDENT)
matmul(Matrices matrices, const Octet* x, u32 tokens, u32 chunks, const float* residual,
       Sorted sorted) {
  const Matrix matrix = GATED ? matrices.first : matrices.of(blockIdx.y);
  if (SAME<FIRST, OTHERS> || blockIdx.y < matrices.second.first_block)
    multiply<FIRST>(matrix, matrices.second, x, tokens, chunks, residual, sorted);
  else
    multiply<OTHERS>(matrix, matrices.second, x, tokens, chunks, residual, sorted);
}
