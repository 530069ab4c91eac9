// Float helpers. Those that numerics/exact.py names too give its bits.
#pragma once

#include <type_traits>

#include "lanes.h"

namespace qdiff::QDIFF_ISA {

constexpr float kLimit = 32639;
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kInfinity = __builtin_inff();

// Not the standard library's, whose copies for several instruction sets the linker would merge.
// With a NaN, both return `b`.
template <class T>
INLINE T larger(T a, T b) {
  return a > b ? a : b;
}
template <class T>
INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

// Combines a vector's halves until one lane is left.
template <class V, class Combine>
INLINE auto fold(V x, Combine combine) {
  using Lane = std::remove_reference_t<decltype(x[0])>;
  constexpr int half = sizeof(V) / sizeof(Lane) / 2;
  if constexpr (half == 1) {
    return combine(Lane(x[0]), Lane(x[1]));
  } else {
    Vector<Lane, half> halves[2];
    __builtin_memcpy(halves, &x, sizeof x);
    return fold(combine(halves[0], halves[1]), combine);
  }
}
template <class V>
INLINE auto sum_of(V x) {
  return fold(x, [](auto a, auto b) INLINE_LAMBDA { return a + b; });
}
template <class V>
INLINE auto largest_of(V x) {
  return fold(x, [](auto a, auto b) INLINE_LAMBDA { return larger(a, b); });
}

template <class V>
INLINE Floats to_floats(V x) {
  return __builtin_convertvector(Ints(x), Floats);
}

INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7FFFFFFF); }

INLINE Floats square_root(Floats x) {
  for (int i = 0; i < kLanes; i++) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

INLINE Floats flush(Floats x, float floor) {
  return Floats(Ints(x) & ~(magnitude(x) < splat(floor)));
}

INLINE float flush(float x, float floor) { return __builtin_fabsf(x) < floor ? 0 : x; }

// Compared as integers, where a NaN is the largest of all.
INLINE float largest_magnitude(const float* x, int count) {
  Ints top{};
  for (int i = 0; i < count; i += kLanes) top = larger(top, Ints(magnitude(load<Floats>(x + i))));
  const int32_t bits = largest_of(top);
  return load<float>(&bits);
}

INLINE void require_finite(float x, const Arithmetic& arithmetic) {
  if (!(x < kInfinity)) arithmetic.overflowed->store(true, std::memory_order_relaxed);
}

INLINE Floats to_half(Floats x) {
  uint16_t halves[kLanes];
  store_halves(halves, x);
  return load_halves(halves);
}
INLINE float to_half(float x) { return to_half(splat(x))[0]; }

INLINE Floats to_bfloat(Floats x) {
  const Words bits = Words(x);
  return x == x ? Floats((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000) : x;
}

INLINE Floats exp2(Floats x) {
  x = smaller(splat(64), larger(splat(-64), x));
  // Adding this rounds to a whole number, and leaves that number's exponent field in the low bits.
  constexpr float kRounder = 0x1.8p23f + 128;
  const Floats shifted = x + kRounder, fraction = x - (shifted - kRounder);
  Floats value = fraction * 0.00132647f + 0.00967151f;
  value = value * fraction + 0.05550734f;
  value = value * fraction + 0.24022242f;
  value = value * fraction + 0.69314700f;
  value = value * fraction + 1.0f;
  return value * Floats((Words(shifted) - 1) << 23);
}

// As numerics/activations.py has them.
INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp2(-(x * kLog2E))); }
INLINE Floats silu(Floats x) { return x / (1.0f + exp2(-(x * kLog2E))); }

INLINE float sum_of_squares(const float* x, int count) {
  Floats lanes[256 / kLanes] = {};
  for (int i = 0; i < count; i += kLanes) {
    const Floats part = load<Floats>(x + i);
    lanes[i % 256 / kLanes] += part * part;
  }
  for (int half = 128 / kLanes; half; half /= 2) {
    for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
  }
  return sum_of(lanes[0]);
}

// What `exact.to_integers` multiplies by, and the scale that it returns.
struct Scaling {
  float factor, scale;
};
INLINE Scaling scaling_for(float bound, float floor) {
  return bound < floor ? Scaling{0, 0} : Scaling{kLimit / bound, bound / kLimit};
}

}  // namespace qdiff::QDIFF_ISA
