// NEON with `sdot`. scalar.h says what each name means.
#pragma once

#include <arm_neon.h>

#define QDIFF_LANES 4
#include "../lanes.h"

namespace qdiff::QDIFF_ISA {

constexpr int kRowVectors = 2, kIntegerTokens = 4, kFloatTokens = 8;
constexpr int kByteBits = 8;
constexpr bool kSignedCodes = true;
constexpr bool kPrefersPairs = false;

template <class V>
INLINE V pinned(V x) {
  asm("" : "+w"(x));
  return x;
}

constexpr int byte_run(int /* bits */) { return 8; }

INLINE Ints byte_dot(Ints sum, Words codes, const int8_t* x, int index) {
  // Four quads share one load, since the instruction picks its quad by lane.
  const int8x16_t quads = vld1q_s8(x + index / 4 * 16);
  switch (index % 4) {
    case 0:
      return Ints(vdotq_laneq_s32(int32x4_t(sum), int8x16_t(codes), quads, 0));
    case 1:
      return Ints(vdotq_laneq_s32(int32x4_t(sum), int8x16_t(codes), quads, 1));
    case 2:
      return Ints(vdotq_laneq_s32(int32x4_t(sum), int8x16_t(codes), quads, 2));
    default:
      return Ints(vdotq_laneq_s32(int32x4_t(sum), int8x16_t(codes), quads, 3));
  }
}

INLINE Words widen(Ints sum, int16_t factor) { return Words(sum) * uint32_t(factor); }

INLINE Words pair_dot(Words sum, Words codes, Words x) {
  const auto a = int16x8_t(codes), b = int16x8_t(x);
  return sum + Words(vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
}

INLINE Words look_up(const uint8_t* table, Words indices) {
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
}

INLINE Words gather(const uint32_t* table, Words indices) {
  return Words{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

INLINE Words load_bytes(const void* from) {
  return Words(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from))))));
}

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
INLINE Ints round_to_ints(Floats x) { return Ints(vcvtnq_s32_f32(float32x4_t(x))); }
INLINE Floats load_halves(const void* from) {
  return Floats(vcvt_f32_f16(load<float16x4_t>(from)));
}
INLINE void store_halves(void* to, Floats x) { store(to, vcvt_f16_f32(float32x4_t(x))); }

}  // namespace qdiff::QDIFF_ISA
