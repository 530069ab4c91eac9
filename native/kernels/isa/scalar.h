// Plain C++ for any CPU: the twin of each instruction set's file, and the contract for a new one.
#pragma once

#define QDIFF_LANES 4
#define UNROLL  // It would take minutes to compile.
#include "../lanes.h"

namespace qdiff::QDIFF_ISA {

// A prefill multiplies this many vectors of rows by this many tokens at once.
constexpr int kRowVectors = 2, kIntegerTokens = 2, kFloatTokens = 4;
constexpr int kByteBits = 8;          // The widest codes that `byte_dot` takes.
constexpr bool kSignedCodes = false;  // Whether it reads them as signed.
constexpr bool kPrefersPairs =
    true;  // Whether one `pair_dot` beats two `byte_dot`s of twice as much.

// Holds a vector in a register, at this point of the code. Left alone, compilers reorder a chain of
// integer sums until every product spills, and load an operand again for each use.
template <class V>
INLINE V pinned(V x) {
  return x;
}

// How many `byte_dot`s in a row a sum holds before it must be widened.
constexpr int byte_run(int /* bits */) { return 8; }

// Adds the products of each lane's four codes with the four activations of quad `index`.
INLINE Ints byte_dot(Ints sum, Words codes, const int8_t* x, int index) {
  for (int i = 0; i < 4; i++) sum += Ints(codes >> 8 * i & 0xFF) * int32_t{x[4 * index + i]};
  return sum;
}

// A run's sum in 32 bits, times `factor`.
INLINE Words widen(Ints sum, int16_t factor) { return Words(sum) * uint32_t(factor); }

// Adds the products of each lane's two signed halves with the two in `x`.
INLINE Words pair_dot(Words sum, Words codes, Words x) {
  const Ints low = (Ints(codes << 16) >> 16) * (Ints(x << 16) >> 16);
  return sum + Words(low) + Words((Ints(codes) >> 16) * (Ints(x) >> 16));
}

// Replaces each byte, which is under 16, with that entry of `table`.
INLINE Words look_up(const uint8_t* table, Words indices) {
  auto bytes = Vector<uint8_t, 4 * kLanes>(indices);
  for (int i = 0; i < 4 * kLanes; i++) bytes[i] = table[bytes[i]];
  return Words(bytes);
}

// Replaces each word with that entry of `table`.
INLINE Words gather(const uint32_t* table, Words indices) {
  for (int i = 0; i < kLanes; i++) indices[i] = table[indices[i]];
  return indices;
}

// One unsigned byte for each lane.
INLINE Words load_bytes(const void* from) {
  return __builtin_convertvector(load<Vector<uint8_t>>(from), Words);
}

// For the float kernels, which may fuse. `exact` never calls it.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

// To nearest, ties to even. Only magnitudes under 2^30 give a meaningful result.
INLINE Ints round_to_ints(Floats x) {
  const Floats size = Floats(Words(x) & 0x7FFFFFFF);
  const Floats whole = size < 0x1p23f ? size + 0x1p23f - 0x1p23f : size;
  const Ints rounded = __builtin_convertvector(whole < 0x1p30f ? whole : Floats{}, Ints);
  return x < 0 ? -rounded : rounded;
}

INLINE Floats load_halves(const void* from) {
  const Words half = __builtin_convertvector(load<Vector<uint16_t>>(from), Words);
  const Words size = half & 0x7FFF;
  const Words normal =
      (size << 13) + (size < 0x7C00 ? Words{} + (112 << 23) : Words{} + (224 << 23));
  const Words subnormal = Words(__builtin_convertvector(Ints(size), Floats) * 0x1p-24f);
  return Floats((size < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
}

INLINE void store_halves(void* to, Floats x) {
  const Words size = Words(x) & 0x7FFFFFFF;
  const Words normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  const Words subnormal = Words(Floats(size) + 0.5f) & 0xFFFF;  // The addition rounds it.
  Words half = size < 113 << 23 ? subnormal : normal;
  half = size < 143 << 23 ? half : Words{} + 0x7C00;
  half = size <= 255 << 23 ? half : Words{} + 0x7E00;
  store(to, __builtin_convertvector(half | (Words(x) >> 16 & 0x8000), Vector<uint16_t>));
}

}  // namespace qdiff::QDIFF_ISA
