// Groups a step's slots by expert, so that matmul.cu reads each expert's weights once.
#include "experts.cuh"

constexpr u32 THREADS = 1024;

// One thread block. The order within an expert is left to chance: no result depends on it.
KERNEL(THREADS) sort_slots(Sorted sorted, Routes routes, u32 slots, u32 tiles, u32 tile_size) {
  __shared__ u32 counts[EXPERTS], own_tiles[EXPERTS], starts[EXPERTS];
  const u32 own = threadIdx.x;
  release_next_kernel();
  await_previous_kernel();
  if (own < EXPERTS) counts[own] = 0;
  for (u32 i = own; i < tiles; i += THREADS) sorted.experts[i] = NONE;
  for (u32 i = own; i < tiles * tile_size; i += THREADS) sorted.slots[i] = NONE;
  __syncthreads();
  for (u32 slot = own; slot < slots; slot += THREADS)
    sorted.places[slot] = atomicAdd(&counts[routes.expert(slot)], 1);
  __syncthreads();
  if (own < EXPERTS) own_tiles[own] = (counts[own] + tile_size - 1) / tile_size;
  __syncthreads();
  if (own < EXPERTS) {
    u32 start = 0;
    for (u32 before = 0; before < own; before++) start += own_tiles[before];
    for (u32 i = 0; i < own_tiles[own]; i++) sorted.experts[start + i] = own;
    starts[own] = start * tile_size;
  }
  __syncthreads();
  for (u32 slot = own; slot < slots; slot += THREADS)
    sorted.slots[sorted.places[slot] += starts[routes.expert(slot)]] = slot;
}
