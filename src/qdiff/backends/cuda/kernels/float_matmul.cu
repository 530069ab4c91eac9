// The matrix product of `f32`: float activations, and weights decoded in the kernel.
//
// A thread block owns 32 rows of TOKENS tokens, a lane one row, and a warp every WARPS-th block.
#include "products.cuh"

constexpr u32 WARPS = 8;

KERNEL(32 * WARPS)
float_matmul(Matrix matrix, const float* x, u32 tokens, u32 columns, Routes routes) {
  __shared__ float warp_sums[TOKENS][WARPS][32];
  const u32 first_token = blockIdx.x * TOKENS, row = 32 * blockIdx.y + lane();
  const u32 chunks = (columns + 255) / 256;
  release_next_kernel();
  await_previous_kernel();
  static_assert(!ROUTED || TOKENS == 1, "each slot has its own matrix");
  if (ROUTED) matrix.go_to_expert<FORMAT>(routes.expert(first_token), chunks);
  const u8* tiles = matrix.weights + u64(blockIdx.y) * chunks * FORMAT::TILE_BYTES;

  float sums[TOKENS] = {};
  for (u32 block = warp(); block < columns / 32; block += WARPS) {
    float weights[32];
    decode(FORMAT{}, {tiles + block / 8 * FORMAT::TILE_BYTES, lane()}, block % 8, weights);
    UNROLL (i, TOKENS) {
      const u32 token = routes.input_row(min(first_token + i, tokens - 1));
      const float* from = x + u64(token) * columns + 32 * block;
      float sum = 0;
#pragma unroll
      for (int j = 0; j < 32; j += 4) {
        const float4 four = *(const float4*)(from + j);
        sum = fmaf(weights[j + 1], four.y, fmaf(weights[j], four.x, sum));
        sum = fmaf(weights[j + 3], four.w, fmaf(weights[j + 2], four.z, sum));
      }
      sums[i] += sum;
    }
  }
  UNROLL (i, TOKENS) warp_sums[i][warp()][lane()] = sums[i];
  __syncthreads();

  static_assert(TOKENS <= WARPS, "each warp ends one token");
  const u32 token = first_token + warp();
  if (warp() >= TOKENS || token >= tokens || row >= matrix.rows) return;
  float total = 0;
  UNROLL (i, WARPS) total += warp_sums[warp()][i][lane()];
  matrix.out[u64(token) * matrix.rows + row] = total + matrix.bias_of(row);
}
