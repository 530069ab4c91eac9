// Interprets a formula of numerics/formula.py, on a strip of a row at a time. The strips stay in
// L1, so this costs little more than a compiled loop, and a new function needs no C++.
#pragma once

#include "math.h"

namespace qdiff::QDIFF_ISA {

constexpr int kStrip = 128;

template <class Function>
INLINE void over_strip(float* y, const float* a, const float* b, Function function) {
  for (int i = 0; i < kStrip; i += kLanes) {
    store(y + i, function(load<Floats>(a + i), load<Floats>(b + i)));
  }
}

INLINE void compute(Primitive primitive, float* y, const float* a, const float* b) {
#define CASE(name, value)      \
  case Primitive::name:        \
    return over_strip(y, a, b, \
                      [](Floats a, [[maybe_unused]] Floats b) INLINE_LAMBDA { return value; })
  switch (primitive) {
    CASE(add, a + b);
    CASE(sub, a - b);
    CASE(mul, a * b);
    CASE(div, a / b);
    CASE(min, smaller(b, a));
    CASE(max, larger(b, a));
    CASE(neg, -a);
    CASE(abs, magnitude(a));
    CASE(sqrt, square_root(a));
    CASE(exp2, exp2(a));
    default:
      __builtin_unreachable();
  }
#undef CASE
}

// Integers: three for each instruction. Floats: the constants and the vectors.
static void pointwise(const RowCall& call) {
  struct Instruction {
    Primitive primitive;
    int32_t a, b;  // Operands; an input's index; or where a constant or a vector lies.
  };
  const auto* program = reinterpret_cast<const Instruction*>(call.integers);
  const int count = call.integer_count / 3;
  alignas(64) float strips[kMaxInstructions][kStrip];
  const float* values[kMaxInstructions];
  for (int i = 0; i < count; i++) {
    values[i] = strips[i];
    if (program[i].primitive != Primitive::constant) continue;
    const Floats constant = splat(call.floats[program[i].a]);
    for (int j = 0; j < kStrip; j += kLanes) store(strips[i] + j, constant);
  }

  for (int first = 0; first < call.width; first += kStrip) {
    const int size = smaller(kStrip, call.width - first);
    for (int i = 0; i < count; i++) {
      const auto [primitive, a, b] = program[i];
      if (primitive == Primitive::input || primitive == Primitive::vector) {
        values[i] = (primitive == Primitive::input ? call.inputs[a] : call.floats + a) + first;
        if (size == kStrip) continue;
        __builtin_memset(strips[i], 0, sizeof strips[i]);
        values[i] = static_cast<float*>(__builtin_memcpy(strips[i], values[i], 4 * size));
      } else if (primitive != Primitive::constant) {
        compute(primitive, strips[i], values[a], values[b]);
      }
    }
    float tail[kStrip];
    float* y = size == kStrip ? call.y + first : tail;
    const float floor = call.arithmetic.floor;
    for (int j = 0; j < kStrip; j += kLanes) {
      store(y + j, flush(load<Floats>(values[count - 1] + j), floor));
    }
    if (size < kStrip) __builtin_memcpy(call.y + first, tail, 4 * size);
  }
}

}  // namespace qdiff::QDIFF_ISA
