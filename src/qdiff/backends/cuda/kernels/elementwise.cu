// The small operations on their own, for when no fusion takes them.
#include "numerics.cuh"

// Where results go, through a pointwise function of each and of another value, if one is fused.
struct Out {
  float* values;
  const float* others;

  DEVICE float ended(float x0, u64 at) const {
#ifdef ENDING
    const float x1 = others[at];
    return flush([&] { ENDING }());
#else
    return x0;
#endif
  }
};

template <class Value>
DEVICE void fill(Out out, u32 count, Value value) {
  release_next_kernel();
  await_previous_kernel();
  float values[4];
  const u32 first = 1024 * blockIdx.x + threadIdx.x;
  UNROLL (i, 4) {
    const u32 at = min(first + 256 * i, count - 1);
    values[i] = out.ended(value(at), at);
  }
  UNROLL (i, 4)
    if (first + 256 * i < count) out.values[first + 256 * i] = values[i];
}

KERNEL(256) keep_rows(Out out, u32 count, const float* x, const u32* rows, u32 width) {
  fill(out, count, [&](u32 i) { return x[u64(rows[i / width]) * width + i % width]; });
}

KERNEL(256)
gather(Out out, u32 count, u32 width, const float* columns, const float* x, int x_width,
       const float* y, int y_width) {
  fill(out, count, [&](u32 i) {
    const int at = columns[i % width];
    const u64 row = i / width;
    return at < 0 ? 0.f : at < x_width ? x[row * x_width + at] : y[row * y_width + at - x_width];
  });
}

KERNEL(256) to_half(Out out, u32 count, const float* x) {
  fill(out, count, [&](u32 i) { return round_to_half(x[i]); });
}

#ifdef FORMULA
KERNEL(256)
pointwise(Out out, u32 count, u32 width, const float* x0, const float* x1, const float* x2,
          const float* x3) {
  fill(out, count, [&](u32 i) { return flush([&] { FORMULA }()); });
}
#endif

KERNEL(256)
rope(Out out, u32 count, const float* x, const float* angles, u32 width, u32 size, u32 rotated,
     Pairing pairing) {
  fill(out, count, [&](u32 i) {
    const float* head = x + i / size * size;
    return rotate([&](int j) { return head[j]; }, i % size, rotated, pairing,
                  angles + i / width * rotated);
  });
}

#ifdef USED
KERNEL(256)
combine(Out out, u32 count, u32 width, const float* slots, const float* routes, const float* shared,
        const float* gates) {
  fill(out, count, [&](u32 i) {
    const u32 token = i / width;
    const float *weights = routes + (2 * token + 1) * USED,
                *x = slots + u64(token) * USED * width + i % width;
    float sum = weights[0] * x[0];
    UNROLL (slot, USED - 1) sum += weights[slot + 1] * x[(slot + 1) * width];
    if (shared) sum += gates ? shared[i] * sigmoid(gates[token]) : shared[i];
    return flush(sum);
  });
}
#endif

// A thread block takes one run of `size` values.
KERNEL(256) rms_norm(Out out, const float* x, u32 size, Norm norm, int* failed) {
  release_next_kernel();
  await_previous_kernel();
  const u64 first = u64(blockIdx.x) * size;
  const float factor = norm.factor(row_squares<256>(x + first, size), size, failed);
  for (u32 i = threadIdx.x; i < size; i += 256)
    out.values[first + i] = out.ended(flush(x[first + i] * factor * norm.weight[i]), first + i);
}
