// Vectors of QDIFF_LANES 32-bit lanes, in the compilers' portable notation. Each file in isa/
// includes this, then adds the few operations that the notation cannot say.
#pragma once

#include <cstdint>

#include "interface.h"

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#if defined(QDIFF_SANITIZE) && !defined(UNROLL)
#define UNROLL  // With a check at every load, it would take minutes to compile.
#elif !defined(UNROLL)
#define UNROLL _Pragma("GCC unroll 16")
#endif

namespace qdiff::QDIFF_ISA {

constexpr int kLanes = QDIFF_LANES;

template <class T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kLanes>
using Vector = typename VectorOf<T, N>::Type;

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;
using Shorts = Vector<uint16_t, 2 * kLanes>;  // The same bits as `Words`.

template <class V>
INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Words splat_word(const void* from) { return load<uint32_t>(from) + Words{}; }

}  // namespace qdiff::QDIFF_ISA
