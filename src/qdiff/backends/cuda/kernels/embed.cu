// Decodes and scales rows of the embedding table, which arrive as tiles. A thread takes a block.
#include "formats.cuh"

KERNEL(256) embed(float* out, const u8* tiles, u32 rows, u32 columns, float scale) {
  await_previous_kernel();
  release_next_kernel();
  const u32 row = 32 * blockIdx.y + lane(), column = 256 * blockIdx.x + 32 * warp();
  if (row >= rows || column >= columns) return;
  const u8* tile = tiles + (u64(blockIdx.y) * gridDim.x + blockIdx.x) * FORMAT::TILE_BYTES;
  float values[32];
  decode(FORMAT{}, {tile, lane()}, warp(), values);
  UNROLL (i, 32) values[i] = flush(flush(values[i]) * scale);
  float4* to = (float4*)(out + u64(row) * columns + column);
#pragma unroll
  for (int i = 0; i < 32; i += 4)
    to[i / 4] = {values[i], values[i + 1], values[i + 2], values[i + 3]};
}
