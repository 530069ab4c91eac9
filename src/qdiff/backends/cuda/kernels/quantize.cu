// Rounds activations for matmul.cu, after the norm if there is one. A thread block takes a token.
#include "products.cuh"

// `out` is [blocks, stride], where `stride` octets hold all tokens.
KERNEL(256)
quantize(Octet* out, u32 stride, const float* x, Norm norm, Routes routes, Sorted sorted,
         int* failed) {
  release_next_kernel();
  await_previous_kernel();
  const u32 token = ROUTED ? sorted.places[blockIdx.x] : blockIdx.x;
  const auto store = [&](u32 block, u32 t, uint4 codes, Scales scales) {
    Octet& octet = out[u64(block) * stride + token / 8];
    octet.halves[token % 2][token & 6][t] = {codes.x, codes.y};
    octet.halves[token % 2][token & 6 | 1][t] = {codes.z, codes.w};
    if (t == 0) octet.scales[token % 8] = scales;
  };
  const float* row = x + u64(routes.input_row(blockIdx.x)) * COLUMNS;
  round_row<COLUMNS, NORMED, 256>(row, norm, failed, store);
}
