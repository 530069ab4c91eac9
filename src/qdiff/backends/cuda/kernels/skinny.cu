// The matrix product under `exact` for a few dozen tokens, as when many sequences decode together.
//
// matmul.cu would have too few thread blocks, each waiting for memory. Here one owns 32 rows by N
// octets of tokens, and each warp takes a chunk of the columns by itself, as in matvec.cu.
#include "tensor_cores.cuh"

constexpr u32 THREADS = 32 * WARPS, SIDES = GATED ? 2 : 1;
constexpr u32 CHUNKS = (COLUMNS + 255) / 256, TASKS = SIDES * CHUNKS;
constexpr u32 RESULTS = 32 * 8 * N, OWN = (RESULTS + THREADS - 1) / THREADS;
constexpr int AHEAD = N > 2 ? 2 : 4;  // Blocks of weights that are in flight.
static_assert(WARPS % SIDES == 0, "a warp must keep to one side of a gate");

// Of one warp. Its lanes unpack a row each, and the tensor cores want each row across four.
union Shared {
  struct {
    uint4 codes[2][32];
    float4 scales[32];
  } blocks[2];
  float sums[8 * N][32 + 4];  // The padding spreads a store over all banks.
};

template <class F>
DEVICE void multiply(Matrix matrix, Matrix up, const Octet* x, u32 tokens, const float* residual,
                     Sorted sorted) {
  Shared *all = (Shared*)dynamic_shared, &shared = all[warp()];
  const u32 band = blockIdx.y - matrix.first_block, g = lane() / 4, t = lane() % 4;
  release_next_kernel();
  if (ROUTED) {
    await_previous_kernel();
    const u32 expert = sorted.experts[blockIdx.x];
    if (expert == NONE) return;
    matrix.go_to_expert<F>(expert, CHUNKS), up.go_to_expert<F>(expert, CHUNKS);
  }
  const u8* weights = GATED && warp() % 2 ? up.weights : matrix.weights;
  const auto tile = [&](u32 task) {
    return weights + u64(band * CHUNKS + task / SIDES) * F::TILE_BYTES;
  };
  constexpr int BLOCKS = 8 * F::PARTS;
  Packed packed[BLOCKS];
  const auto begin = [&](u32 task) {
    UNROLL (b, AHEAD) packed[b] = F::fetch({tile(min(task, TASKS - 1)), lane()}, b);
  };
  if (warp() < TASKS) prefetch(tile(warp()), F::TILE_BYTES);
  begin(warp());
  await_previous_kernel();

  const u32 stride = gridDim.x * N;
  Activations activations[N];
  const auto octets = [&](u32 task) {
    return x + u64(min(task / SIDES, CHUNKS - 1) * 8) * stride + blockIdx.x * N;
  };
  UNROLL (n, N) activations[n] = Activations(octets(warp())[n]);
  float totals[SIDES][OWN] = {};

#pragma unroll 1
  for (u32 first = 0; first < TASKS; first += WARPS) {
    if (const u32 task = first + warp(); task < TASKS) {
      if (task + WARPS < TASKS) prefetch(tile(task + WARPS), F::TILE_BYTES);
      float sums[2][N][4] = {};
      UNROLL (b, BLOCKS) {
        if (b + AHEAD < BLOCKS)
          packed[(b + AHEAD) % BLOCKS] = F::fetch({tile(task), lane()}, b + AHEAD);
        const Block w = F::unpack(packed[b], b);
        if (b == BLOCKS - 1) begin(task + WARPS);
        auto& staged = shared.blocks[b % 2];
        staged.codes[0][lane()] = {w.codes[0], w.codes[1], w.codes[2], w.codes[3]};
        staged.codes[1][lane()] = {w.codes[4], w.codes[5], w.codes[6], w.codes[7]};
        staged.scales[lane()] = {w.scale[0], w.minimum[0], w.scale[1], w.minimum[1]};
        __syncwarp();
        Rows rows[2];
        UNROLL (m, 2) rows[m] = Rows(&staged.codes[lane() / 16][16 * m], &staged.scales[16 * m]);
        const Octet* next =
            b == BLOCKS - 1 ? octets(task + WARPS) : octets(task) + (b / F::PARTS + 1) * stride;
        UNROLL (n, N) {
          UNROLL (m, 2) add_products<F>(sums[m][n], rows[m], activations[n]);
          if (b % F::PARTS == F::PARTS - 1) activations[n] = Activations(next[n]);
        }
      }
      __syncwarp();
      UNROLL (m, 2)
        UNROLL (n, N)
          UNROLL (i, 4) shared.sums[8 * n + 2 * t + i % 2][16 * m + i / 2 * 8 + g] = sums[m][n][i];
    }
    __syncthreads();
    UNROLL (i, OWN) {
      const u32 token = min(i * WARPS + warp(), 8 * N - 1);
      UNROLL (from, WARPS)
        if (TASKS % WARPS == 0 || first + from < TASKS)
          totals[from % SIDES][i] += all[from].sums[token][lane()];
    }
    __syncthreads();
  }

  const u32 row = 32 * band + lane();
  if (row >= matrix.rows) return;
  const float bias = matrix.bias_of(row), up_bias = GATED ? up.bias_of(row) : 0.0f;
  u32 out_rows[OWN];
  float others[OWN];  // All loads come before the first store, which they could not pass.
  UNROLL (i, OWN) {
    const u32 own = i * WARPS + warp(), place = blockIdx.x * 8 * N + own;
    out_rows[i] = own >= 8 * N ? NONE : ROUTED ? sorted.slots[place] : place;
    others[i] = GATED ? flush(totals[SIDES - 1][i] + up_bias) : 0.0f;
    if (!GATED && residual && out_rows[i] < tokens)
      others[i] = residual[u64(out_rows[i]) * matrix.rows + row];
  }
  UNROLL (i, OWN)
    if (out_rows[i] < tokens)
      matrix.out[u64(out_rows[i]) * matrix.rows + row] =
          flush(ending(flush(totals[0][i] + bias), others[i]));
}

// The grid is tokens by bands of 32 rows.
KERNEL(THREADS, RESIDENT)
skinny(Matrices matrices, const Octet* x, u32 tokens, const float* residual, Sorted sorted) {
  const Matrix matrix = GATED ? matrices.first : matrices.of(blockIdx.y);
  if (SAME<FIRST, OTHERS> || blockIdx.y < matrices.second.first_block)
    multiply<FIRST>(matrix, matrices.second, x, tokens, residual, sorted);
  else
    multiply<OTHERS>(matrix, matrices.second, x, tokens, residual, sorted);
}
