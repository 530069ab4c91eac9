// Prefill's matrix product under `exact`, on integer tensor cores. It is bound by the float
// operations that scale each block's dot product.
//
// A thread block owns ROWS x TOKENS results, and a warp M x N tiles of 16 rows x 8 tokens. The
// warps multiply STAGE blocks from one buffer of shared memory and fill the other meanwhile. They
// do so in turns, in each of which a thread also fetches and unpacks one block.
#include "tensor_cores.cuh"

constexpr u32 THREADS = 32 * WARPS_M * WARPS_N, ROWS = 16 * M * WARPS_M, OCTETS = N * WARPS_N;
constexpr u32 STAGES = 8 / STAGE;  // In a chunk.
constexpr u32 TURN_BLOCKS = THREADS / ROWS;
constexpr int TURNS_UNROLLED = UNROLLED;  // A pragma expands no macro.

template <class F>
struct Stage {
  static constexpr u32 BLOCKS = STAGE * F::PARTS;
  Octet activations[STAGE][OCTETS];
  uint4 codes[BLOCKS][2][ROWS];
  float4 scales[BLOCKS][ROWS];  // Each group's scale and minimum.
};

template <class F>
DEVICE void add_block(float (&sums)[M][N][4], const Stage<F>& stage, u32 b) {
  const u32 first_row = warp() % WARPS_M * 16 * M, first_octet = warp() / WARPS_M * N;
  Activations x[N];
  UNROLL (n, N) x[n] = Activations(stage.activations[b / F::PARTS][first_octet + n]);
  UNROLL (m, M) {
    const u32 row = first_row + 16 * m;
    const Rows rows(&stage.codes[b][lane() / 16][row], &stage.scales[b][row]);
    UNROLL (n, N) add_products<F>(sums[m][n], rows, x[n]);
  }
}

// Brings a stage's activations into its buffer. Its blocks are `stride` octets apart.
template <class F>
struct Supply {
  Stage<F>* buffers;
  const Octet* first;
  u32 stride;

#if CAPABILITY == 90 && N * WARPS_N >= 8  // Where bulk copies were timed, and are faster.
  static DEVICE Delivery& delivery(u32 stage) {
    __shared__ Delivery deliveries[2];
    return deliveries[stage % 2];
  }

  DEVICE void start(u32 stage) const {
    if (threadIdx.x) return;
    if (stage == 0) delivery(0).open(), delivery(1).open();
    auto& blocks = buffers[stage % 2].activations;
    delivery(stage).expect(sizeof blocks);
    UNROLL (b, STAGE)
      delivery(stage).copy(blocks[b], first + u64(stage * STAGE + b) * stride, sizeof blocks[b]);
  }

  // It is also a barrier, after which the other buffer is free.
  DEVICE void await(u32 stage) const {
    __syncthreads();
    delivery(stage).await(stage / 2);
  }
#else
  // Each block is copied by its own threads.
  DEVICE void start(u32 stage) const {
    constexpr u32 QUADS = OCTETS * sizeof(Octet) / 16, COPIERS = THREADS / STAGE;
    const u32 b = threadIdx.x / COPIERS;
    const uint4* from = (const uint4*)(first + u64(stage * STAGE + b) * stride);
    uint4* to = (uint4*)buffers[stage % 2].activations[b];
    UNROLL (i, (QUADS + COPIERS - 1) / COPIERS) {
      const u32 at = threadIdx.x % COPIERS + i * COPIERS;
      if (QUADS % COPIERS == 0 || at < QUADS) copy_to_shared(to + at, from + at);
    }
  }

  DEVICE void await(u32) const {
    await_copies();
    __syncthreads();
  }
#endif
};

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
  constexpr u32 TURNS = Stage<F>::BLOCKS / TURN_BLOCKS, CHUNK_BLOCKS = 8 * F::PARTS;
  static_assert(TURNS > 0 && THREADS % ROWS == 0, "the threads must share a stage evenly");
  // With a gate, the lower half of each 16 rows is `up`'s, so that a lane ends with both sides.
  const auto matrix_row = [&](u32 row) {
    row += (blockIdx.y - matrix.first_block) * ROWS;
    return GATED ? row / 16 * 8 + row % 8 : row;
  };
  const u32 own_row = threadIdx.x % ROWS, own_block = threadIdx.x / ROWS;
  const u32 source_row = min(matrix_row(own_row), matrix.rows - 1);
  const u8* tiles = (GATED && own_row & 8 ? up.weights : matrix.weights) +
                    u64(source_row / 32) * chunks * F::TILE_BYTES;
  const Supply<F> supply{buffers, x + blockIdx.x * OCTETS, gridDim.x * OCTETS};

  // A block counts from the start of the row. Past its end the last chunk comes again, unused.
  const auto fetch = [&](u32 block) {
    const u8* tile = tiles + min(block / CHUNK_BLOCKS, chunks - 1) * F::TILE_BYTES;
    return F::fetch({tile, source_row % 32}, block % CHUNK_BLOCKS);
  };
  const auto publish = [&](const Block& w, u32 block) {
    Stage<F>& to = buffers[block / Stage<F>::BLOCKS % 2];
    const u32 b = block % Stage<F>::BLOCKS;
    to.codes[b][0][own_row] = {w.codes[0], w.codes[1], w.codes[2], w.codes[3]};
    to.codes[b][1][own_row] = {w.codes[4], w.codes[5], w.codes[6], w.codes[7]};
    to.scales[b][own_row] = {w.scale[0], w.minimum[0], w.scale[1], w.minimum[1]};
  };

  supply.start(0);
  UNROLL (turn, TURNS) {
    const u32 block = turn * TURN_BLOCKS + own_block;
    publish(F::unpack(fetch(block), block), block);
  }
  u32 next = Stage<F>::BLOCKS + own_block;
  Packed packed = fetch(next);
  float totals[M][N][4] = {}, sums[M][N][4] = {};
#pragma unroll 1
  for (u32 stage = 0; stage < chunks * STAGES; stage++) {
    supply.await(stage);
    if (stage + 1 < chunks * STAGES) supply.start(stage + 1);
#pragma unroll TURNS_UNROLLED
    for (u32 turn = 0; turn < TURNS; turn++, next += TURN_BLOCKS) {
      const Block w = F::unpack(packed, next % CHUNK_BLOCKS);
      packed = fetch(next + TURN_BLOCKS);
      UNROLL (b, TURN_BLOCKS) {
        add_block<F>(sums, buffers[stage % 2], turn * TURN_BLOCKS + b);
        if (b == 0) publish(w, next);  // Among the products, which hide the stores.
      }
    }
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
