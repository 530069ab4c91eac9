// Takes rows as the file holds them to tiles (see blocks.cuh).
#include "blocks.cuh"

// A thread block writes one tile. Byte i of a row's chunk comes from its byte `order[i]`.
KERNEL(256)
repack(u32* tiles, const u8* from, u32 rows, u32 row_bytes, const u16* order, u32 chunk_bytes) {
  release_next_kernel();
  await_previous_kernel();
  const u32 words = (chunk_bytes + 3) / 4, row = 32 * blockIdx.y + lane();
  u32* tile = tiles + (u64(blockIdx.y) * gridDim.x + blockIdx.x) * 32 * words;
  for (u32 i = warp(); i < words; i += 8) {
    u32 value = 0;
    UNROLL (j, 4) {
      if (row >= rows || 4 * i + j >= chunk_bytes) break;
      const u32 at = blockIdx.x * chunk_bytes + order[4 * i + j];
      if (at < row_bytes) value |= u32(from[u64(row) * row_bytes + at]) << 8 * j;
    }
    tile[i < words / 4 * 4 ? 128 * (i / 4) + 4 * lane() + i % 4 : 32 * i + lane()] = value;
  }
}
