// AVX-512 (F, BW, DQ and VL), with and without VNNI. scalar.h says what each name means.
#pragma once

// GCC 12 takes the header's own deliberately undefined vectors for mistakes.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define QDIFF_LANES 16
#include "../lanes.h"

namespace qdiff::QDIFF_ISA {

constexpr int kRowVectors = 2, kIntegerTokens = 8, kFloatTokens = 8;
constexpr bool kSignedCodes = false;
constexpr bool kPrefersPairs = true;

template <class V>
INLINE V pinned(V x) {
  asm volatile("" : "+v"(x));
  return x;
}

#ifdef __AVX512VNNI__

constexpr int kByteBits = 8;
constexpr int byte_run(int /* bits */) { return 8; }

INLINE Ints byte_dot(Ints sum, Words codes, const int8_t* x, int index) {
  const Words quad = splat_word(x + 4 * index);
  return pinned(Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(quad))));
}

INLINE Words widen(Ints sum, int16_t factor) { return Words(sum) * uint32_t(factor); }

INLINE Words pair_dot(Words sum, Words codes, Words x) {
  return pinned(Words(_mm512_dpwssd_epi32(__m512i(sum), __m512i(codes), __m512i(x))));
}

#else

// As AVX2: byte products are summed in 16 bits.
constexpr int kByteBits = 6;
constexpr int byte_run(int bits) { return bits <= 4 ? 8 : 128 >> bits; }

INLINE Ints byte_dot(Ints sum, Words codes, const int8_t* x, int index) {
  const __m512i products = _mm512_maddubs_epi16(__m512i(codes), __m512i(splat_word(x + 4 * index)));
  return pinned(Ints(Shorts(sum) + Shorts(products)));
}

INLINE Words widen(Ints sum, int16_t factor) {
  return Words(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(factor)));
}

INLINE Words pair_dot(Words sum, Words codes, Words x) {
  return pinned(sum + Words(_mm512_madd_epi16(__m512i(codes), __m512i(x))));
}

#endif

INLINE Words look_up(const uint8_t* table, Words indices) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(indices)));
}

INLINE Words gather(const uint32_t* table, Words indices) {
  return Words(_mm512_i32gather_epi32(__m512i(indices), table, 4));
}

INLINE Words load_bytes(const void* from) {
  return Words(_mm512_cvtepu8_epi32(load<__m128i>(from)));
}

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Ints round_to_ints(Floats x) { return Ints(_mm512_cvtps_epi32(x)); }
INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_halves(void* to, Floats x) { store(to, _mm512_cvtps_ph(x, 0)); }

}  // namespace qdiff::QDIFF_ISA
