// The twins of graph/recurrence.py. A vector's lanes hold channels, or columns of a state, so each
// lane does the definition's operations in its order.
#pragma once

#include "panel.h"

namespace qdiff::QDIFF_ISA {

// The state is the last inputs, oldest first.
static void convolve(const Convolution& op, const Run& run, int first, int end,
                     const Arithmetic& arithmetic) {
  const int channels = op.channels, kept = op.taps - 1;
  const auto input = [&](int i) {
    return i < kept ? run.state + i * channels : run.inputs[0] + size_t(i - kept) * channels;
  };
  const size_t bytes = (end - first) * sizeof(float);
  for (int i = 0; run.is_new && i < kept; i++) {
    __builtin_memset(run.state + i * channels + first, 0, bytes);
  }
  for (int token = 0; token < run.tokens; token++) {
    const float* rows[kMaxTaps];
    for (int tap = 0; tap < op.taps; tap++) rows[tap] = input(token + tap);
    for (int i = first; i < end; i += kLanes) {
      Floats y{};
      for (int tap = 0; tap < op.taps; tap++) {
        y += load<Floats>(rows[tap] + i) * load<Floats>(op.weights + tap * channels + i);
      }
      if (op.bias) y += load<Floats>(op.bias + i);
      store(run.y + size_t(token) * channels + i, flush(op.silu ? silu(y) : y, arithmetic.floor));
    }
  }
  for (int i = 0; i < kept; i++) {
    __builtin_memcpy(run.state + i * channels + first, input(run.tokens + i) + first, bytes);
  }
}

constexpr int kSums = 8;  // The running sums of `recurrence.dot`.

template <class T>
INLINE T fold_sums(const T (&s)[kSums]) {
  return ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
}

INLINE void unit_length(const float* x, int size, float epsilon, float* y,
                        const Arithmetic& arithmetic) {
  float sums[kSums] = {};
  for (int i = 0; i < size; i += kSums) {
    for (int j = 0; j < kSums; j++) sums[j] += x[i + j] * x[i + j];
  }
  const float squares = fold_sums(sums);
  require_finite(squares, arithmetic);
  const float inverse = 1 / __builtin_sqrtf(squares + epsilon);
  for (int i = 0; i < size; i += kLanes) {
    store(y + i, flush(load<Floats>(x + i) * inverse, arithmetic.floor));
  }
}

// `recurrence.scan_step` on kLanes columns. Meanwhile it fetches as much from `ahead` on.
INLINE Floats scan_step(Floats* state, int size, const float* q, const float* k, Floats v,
                        float decay, float beta, bool corrects, float floor, const Floats* ahead) {
  if (corrects) {
    Floats sums[kSums] = {};
    for (int i = 0; i < size; i += kSums) {
      UNROLL for (int j = 0; j < kSums; j++) sums[j] += state[i + j] * decay * k[i + j];
    }
    v -= fold_sums(sums);
  }
  const Floats update = flush(beta * v, floor);
  Floats sums[kSums] = {};
  for (int i = 0; i < size; i += kSums) {
    prefetch(reinterpret_cast<const uint8_t*>(ahead + i), kSums * sizeof(Floats));
    UNROLL for (int j = 0; j < kSums; j++) {
      const Floats next = flush(state[i + j] * decay + k[i + j] * update, floor);
      state[i + j] = next;
      sums[j] += next * q[i + j];
    }
  }
  return fold_sums(sums);
}

// One head. Its state is [value size / kLanes][key size][kLanes].
static void scan(const ScanShape& op, const Run& run, int head, const Arithmetic& arithmetic) {
  // Their queries and keys stay in the first-level cache, beside one vector's columns.
  constexpr int kTokens = 16;
  // Even in plain floats, a state must not decay into the subnormal numbers, which are slow.
  const float floor = larger(arithmetic.floor, 0x1p-64f);
  const int size = op.key_size, keys = op.key_heads * size, values = op.heads * op.value_size;
  const int key_head = op.tiled ? head % op.key_heads : head / (op.heads / op.key_heads);
  const size_t width = 2 * keys + values;
  float* own = run.state + size_t(head) * size * op.value_size;
  if (run.is_new) __builtin_memset(own, 0, size * op.value_size * sizeof(float));

  float units[kTokens * 2 * kMaxKeySize];
  for (int first = 0; first < run.tokens; first += kTokens) {
    const int count = smaller(kTokens, run.tokens - first);
    const float* pairs[kTokens][2];  // Each token's query and key.
    for (int i = 0; i < 2 * count; i++) {
      const float* x = run.inputs[0] + (first + i / 2) * width + i % 2 * keys + key_head * size;
      if (op.corrects) unit_length(x, size, op.epsilon, units + i * size, arithmetic);
      pairs[i / 2][i % 2] = op.corrects ? units + i * size : x;
    }
    for (int column = 0; column < op.value_size; column += kLanes) {
      auto* state = reinterpret_cast<Floats*>(own + column * size);
      const int at = head * op.value_size + column;
      for (int i = 0; i < count; i++) {
        const size_t token = first + i, gate = token * op.heads + head;
        const Floats v = load<Floats>(run.inputs[0] + token * width + 2 * keys + at);
        Floats y = scan_step(state, size, pairs[i][0], pairs[i][1], v, run.inputs[1][gate],
                             run.inputs[2][gate], op.corrects, floor, state + 2 * size) *
                   op.scale;
        if (op.skip) y += op.skip[head] * v;
        store(run.y + token * values + at, flush(y, arithmetic.floor));
      }
    }
  }
}

}  // namespace qdiff::QDIFF_ISA
