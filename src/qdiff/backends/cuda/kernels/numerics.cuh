// The scalar steps of numerics/exact.py. Kernels compile without fusing or flushing and with IEEE
// division and square root, so each operator here is the one that the definition names.
#pragma once

#include "constants.cuh"  // Written by compiler.py, from the definition.
#include "hardware.cuh"

constexpr u32 WARP = 0xffffffff;
// Adding this rounds a float under 2^22 to an integer, and leaves that in the low bits.
constexpr float ROUNDER = 12582912.0f;

DEVICE u32 lane() { return threadIdx.x % 32; }
DEVICE u32 warp() { return threadIdx.x / 32; }
DEVICE float infinity() { return __uint_as_float(0x7f800000); }

// Folds each run of LANES lanes by halves. Every lane of the run gets the result.
template <int LANES, class T, class Op>
DEVICE T fold(T value, Op op) {
#pragma unroll
  for (int half = LANES / 2; half > 0; half /= 2)
    value = op(value, __shfl_xor_sync(WARP, value, half));
  return value;
}

template <int LANES, class T>
DEVICE T sum_over(T value) {
  return fold<LANES>(value, [](T a, T b) { return a + b; });
}

template <int LANES, class T>
DEVICE T max_over(T value) {
  return fold<LANES>(value, [](T a, T b) { return max(a, b); });
}

DEVICE float flush(float x) { return EXACT && fabsf(x) < FLOOR ? 0.0f : x; }

// Magnitudes compare as integers, because that keeps a NaN where fmaxf would drop it.
DEVICE u32 magnitude(float x) { return __float_as_uint(x) & 0x7fffffff; }

// `failed` is a word of the host's memory, which it reads after the step.
DEVICE void require_finite(float x, int* failed) {
  if (EXACT && !(fabsf(x) < infinity())) *failed = 1;
}

// For x in [-64, 64].
DEVICE float exp2_in_range(float x) {
  const float shifted = x + ROUNDER, fraction = x - (shifted - ROUNDER);
  const float coefficients[] = EXP2;
  constexpr int degree = sizeof coefficients / sizeof(float) - 1;
  float value = coefficients[degree];
#pragma unroll
  for (int i = degree - 1; i >= 0; i--) value = value * fraction + coefficients[i];
  return __uint_as_float(__float_as_uint(value) + (__float_as_uint(shifted) << 23));
}

// The primitives of numerics/formula.py that are no operator.
DEVICE float smaller(float a, float b) { return b < a ? b : a; }
DEVICE float larger(float a, float b) { return b > a ? b : a; }
DEVICE float two_to(float x) {
  return EXACT ? exp2_in_range(fminf(fmaxf(x, -64.0f), 64.0f)) : exp2f(fminf(x, 126.0f));
}

// Of numerics/activations.py, for the operations that have them built in.
DEVICE float sigmoid(float x) { return 1.0f / (1.0f + two_to(-(x * LOG2_E))); }
DEVICE float silu(float x) { return x / (1.0f + two_to(-(x * LOG2_E))); }

// `to_integers`: what takes values up to `bound` to 16-bit codes, and back.
struct Rounding {
  float factor, scale;

  DEVICE Rounding(float bound, float floor = FLOOR)
      : factor(bound >= floor ? LIMIT / fmaxf(bound, floor) : 0.0f),
        scale(bound >= floor ? bound / LIMIT : 0.0f) {}

  // A code is `256 * high + low`, both signed bytes. Adding 128 makes them the two low bytes of
  // this word, but for the sign bit of `low`.
  DEVICE u32 biased(float x) const { return __float_as_uint(x * factor + (ROUNDER + 128)); }

  static DEVICE int code(u32 biased) { return int(biased - __float_as_uint(ROUNDER + 128)); }
};

// Four codes, as the integer instructions take them.
struct Bytes {
  u32 high, low;

  DEVICE Bytes(u32 a, u32 b, u32 c, u32 d) {
    const u32 first = __byte_perm(a, b, 0x5140), second = __byte_perm(c, d, 0x5140);
    high = __byte_perm(first, second, 0x7632);
    low = __byte_perm(first, second, 0x5410) ^ 0x80808080;
  }
};

// Ends `sum_of_squares`. Lane i of the warp holds the running sums i, i + 32, ...
DEVICE float fold_squares(float (&sums)[8]) {
#pragma unroll
  for (int half = 4; half > 0; half /= 2)
    UNROLL (i, half) sums[i] += sums[i + half];
  return sum_over<32>(sums[0]);
}

// An RMS norm's arguments. Where the norm is optional, a null `weight` means none.
struct Norm {
  const float* weight;  // Already flushed.
  float epsilon;

  DEVICE float factor(float squares, int size, int* failed) const {
    const float mean = squares / float(size);
    require_finite(mean, failed);
    return 1.0f / sqrtf(mean + epsilon);
  }
};

// The sum of a row's squares, by a whole thread block, for each of its threads.
template <int THREADS>
DEVICE float row_squares(const float* x, int size) {
  __shared__ float running[256];
  for (int first = threadIdx.x; first < 256; first += THREADS) {
    float sum = 0;
#pragma unroll 16
    for (int at = 0; at < size; at += 256) {
      const float value = at + 256 <= size || at + first < size ? x[at + first] : 0.0f;
      sum += value * value;
    }
    running[first] = sum;
  }
  __syncthreads();
  float sums[8];
  UNROLL (i, 8) sums[i] = running[32 * i + lane()];
  return fold_squares(sums);
}

enum Pairing { neighbours, halves };

// Element i of a head whose first `size` are rotated. `value` gives its elements.
template <class Value>
DEVICE float rotate(Value value, u32 i, u32 size, Pairing pairing, const float* angles) {
  if (i >= size) return value(i);
  const u32 half = size / 2, pair = pairing == halves ? i % half : i / 2;
  const u32 first = pairing == halves ? pair : 2 * pair;
  const float a = value(first), b = value(first + (pairing == halves ? half : 1));
  const float cosine = angles[pair], sine = angles[half + pair];
  return flush(i == first ? a * cosine - b * sine : a * sine + b * cosine);
}
