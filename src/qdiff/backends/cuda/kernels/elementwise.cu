// The small operations on their own, for when no fusion takes them.
#include "numerics.cuh"

template <class Value>
DEVICE void fill(float* out, u32 count, Value value) {
  release_next_kernel();
  await_previous_kernel();
  float values[4];
  const u32 first = 1024 * blockIdx.x + threadIdx.x;
  UNROLL (i, 4) values[i] = value(min(first + 256 * i, count - 1));
  UNROLL (i, 4)
    if (first + 256 * i < count) out[first + 256 * i] = values[i];
}

KERNEL(256) keep_rows(float* out, u32 count, const float* x, const u32* rows, u32 width) {
  fill(out, count, [&](u32 i) { return x[u64(rows[i / width]) * width + i % width]; });
}

KERNEL(256)
gather(float* out, u32 count, u32 width, const float* columns, const float* x, int x_width,
       const float* y, int y_width) {
  fill(out, count, [&](u32 i) {
    const int at = columns[i % width];
    const u64 row = i / width;
    return at < 0 ? 0.f : at < x_width ? x[row * x_width + at] : y[row * y_width + at - x_width];
  });
}

KERNEL(256) to_half(float* out, u32 count, const float* x) {
  fill(out, count, [&](u32 i) { return round_to_half(x[i]); });
}

#ifdef FORMULA
KERNEL(256)
pointwise(float* out, u32 count, u32 width, const float* x0, const float* x1, const float* x2,
          const float* x3) {
  fill(out, count, [&](u32 i) { return flush([&] { FORMULA }()); });
}
#endif

KERNEL(256)
rope(float* out, u32 count, const float* x, const float* angles, u32 width, u32 size,
     Pairing pairing) {
  fill(out, count, [&](u32 i) {
    const float* head = x + i / size * size;
    return rotate([&](int j) { return head[j]; }, i % size, size, pairing,
                  angles + i / width * size);
  });
}

// A thread block takes one run of `size` values.
KERNEL(256) rms_norm(float* out, const float* x, u32 size, Norm norm, int* failed) {
  release_next_kernel();
  await_previous_kernel();
  const u64 first = u64(blockIdx.x) * size;
  const float factor = norm.factor(row_squares<256>(x + first, size), size, failed);
  for (u32 i = threadIdx.x; i < size; i += 256)
    out[first + i] = flush(x[first + i] * factor * norm.weight[i]);
}
