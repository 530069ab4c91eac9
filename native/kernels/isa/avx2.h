// AVX2 with FMA and F16C. scalar.h says what each name means.
#pragma once

#include <immintrin.h>

#define QDIFF_LANES 8
#include "../lanes.h"

namespace qdiff::QDIFF_ISA {

constexpr int kRowVectors = 2, kIntegerTokens = 4, kFloatTokens = 6;
constexpr int kByteBits = 6;
constexpr bool kSignedCodes = false;
constexpr bool kPrefersPairs = true;

// Byte products are summed in 16 bits, and each `byte_dot` adds up to 2 * 128 * (2^bits - 1).
constexpr int byte_run(int bits) { return bits <= 4 ? 8 : 128 >> bits; }

template <class V>
INLINE V pinned(V x) {
  asm volatile("" : "+x"(x));
  return x;
}

INLINE Ints byte_dot(Ints sum, Words codes, const int8_t* x, int index) {
  const __m256i products = _mm256_maddubs_epi16(__m256i(codes), __m256i(splat_word(x + 4 * index)));
  return pinned(Ints(Shorts(sum) + Shorts(products)));
}

INLINE Words widen(Ints sum, int16_t factor) {
  return Words(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(factor)));
}

INLINE Words pair_dot(Words sum, Words codes, Words x) {
  return pinned(sum + Words(_mm256_madd_epi16(__m256i(codes), __m256i(x))));
}

INLINE Words look_up(const uint8_t* table, Words indices) {
  const __m256i entries = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return Words(_mm256_shuffle_epi8(entries, __m256i(indices)));
}

INLINE Words gather(const uint32_t* table, Words indices) {
  return Words(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(indices), 4));
}

INLINE Words load_bytes(const void* from) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Ints round_to_ints(Floats x) { return Ints(_mm256_cvtps_epi32(x)); }
INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE void store_halves(void* to, Floats x) { store(to, _mm256_cvtps_ph(x, 0)); }

}  // namespace qdiff::QDIFF_ISA
