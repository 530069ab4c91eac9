// Lets the thread block that ends last finish a row's work, with no block waiting for another.
#pragma once

#include "hardware.cuh"

// For one of the row's `gridDim.x` blocks it is true, and that one can read what all have written,
// past L1. `arrivals` starts at 0, and is left so.
DEVICE bool is_last_block(u32* arrivals) {
  __threadfence();
  __syncthreads();
  const bool is_last = threadIdx.x == 0 && atomicInc(arrivals, gridDim.x - 1) == gridDim.x - 1;
  if (is_last) __threadfence();
  return __syncthreads_or(is_last);
}
