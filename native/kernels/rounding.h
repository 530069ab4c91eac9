// Rounding activations: the twin of numerics/rounding.py.
#pragma once

#include "math.h"

namespace qdiff::QDIFF_ISA {

// The value that a lopsided rounding maps to `limit`: the signed extreme, negated.
INLINE float lopsided_extreme(const float* x, float largest) {
  while (__builtin_fabsf(*x) < largest) x++;
  return -*x;
}

INLINE Scaling block_scaling(const float* x, const Rounding& rounding,
                             const Arithmetic& arithmetic) {
  float extreme = largest_magnitude(x, rounding.block);
  require_finite(extreme, arithmetic);
  if (rounding.wide()) return scaling_for(extreme, kFloor);
  if (rounding.lopsided) extreme = lopsided_extreme(x, extreme);
  float factor = rounding.limit / extreme, scale = extreme / rounding.limit;
  if (rounding.from_extreme == Rounding::FromExtreme::scale) factor = 1 / scale;
  if (rounding.from_extreme == Rounding::FromExtreme::factor) scale = 1 / factor;
  return {__builtin_fabsf(factor) < kInfinity ? factor : 0, scale};
}

INLINE Ints round_codes(Floats scaled, const Rounding& rounding) {
  Ints codes = round_to_ints(scaled);
  if (rounding.ties_away) {
    const Floats left = scaled - to_floats(codes);
    codes += ((left == -0.5f) & (scaled < 0)) - ((left == 0.5f) & (scaled > 0));  // True is -1.
  }
  return rounding.lopsided ? smaller(codes, Ints{} + (rounding.limit - 1)) : codes;
}

INLINE float block_total(const float* x, int32_t sum, float scale, float stored,
                         const Rounding& rounding) {
  switch (rounding.totals) {
    case Rounding::Totals::codes:
      return sum * stored;
    case Rounding::Totals::half:
      return to_half(sum * scale);
    case Rounding::Totals::half_operands:
      return to_half(to_half(float(sum)) * stored);
    case Rounding::Totals::inputs:
      break;
  }
  Floats total{};
  for (int i = 0; i < 32; i += kLanes) total += load<Floats>(x + i);
  return to_half(sum_of(total));
}

static void quantize_chunk(const float* x, int count, const Rounding rounding, Quantized y,
                           const Arithmetic& arithmetic) {
  Scaling scalings[kChunk / 32];
  for (int b = 0; b < count / 32; b++) {
    const bool starts = (32 * b & (rounding.block - 1)) == 0;
    scalings[b] = starts ? block_scaling(x + 32 * b, rounding, arithmetic) : scalings[b - 1];
  }

  int32_t codes[kChunk];
  ChunkScales& of = *y.scales;
  for (int b = 0; b < count / 32; b++) {
    const auto [factor, scale] = scalings[b];
    const float stored = of.scales[b] = rounding.half_scale ? to_half(scale) : scale;
    uint32_t whole = 0;  // Unsigned, since the codes of an infinity may wrap.
    UNROLL for (int half = 2 * b; half < 2 * b + 2; half++) {
      Words sums{};
      UNROLL for (int i = 0; i < 16; i += kLanes) {
        const Ints part = round_codes(load<Floats>(x + 16 * half + i) * factor, rounding);
        store(codes + 16 * half + i, part);
        sums += Words(part);
      }
      whole += of.sums16[half] = sum_of(sums);
      of.totals16[half] = of.sums16[half] * stored;
    }
    of.sums32[b] = whole;
    of.totals32[b] = block_total(x + 32 * b, of.sums32[b], scale, stored, rounding);
  }

  // Plain loops, which compilers turn into each instruction set's packing shuffles.
  int16_t shorts[kChunk];
  for (int i = 0; i < count; i++) shorts[i] = int16_t(codes[i]);
  for (int i = 0; i < count; i++) y.bytes->low[i] = int8_t(shorts[i]);
  for (int i = 0; i < count; i++) y.bytes->high[i] = int8_t(uint16_t(shorts[i] + 128) >> 8);
#ifdef QDIFF_SQUARES
  interleave_planes(*y.bytes, count, *y.pairs);
#else
  for (int i = 0; i < count; i += 2 * kLanes) {
    const auto quads = load<Vector<uint64_t, kLanes / 2> >(shorts + i);
    const auto swap = (quads ^ quads >> 16) & 0xFFFF0000;
    store(y.pairs->codes + i, quads ^ swap ^ swap << 16);
  }
#endif
}

static void quantize(const float* x, int width, const Rounding& rounding, Quantized y,
                     const Arithmetic& arithmetic) {
  for (int first = 0; first < width; first += kChunk) {
    quantize_chunk(x + first, smaller(kChunk, width - first), rounding, y.at(first / kChunk, 0),
                   arithmetic);
  }
}

static void round(const float* x, int width, const Rounding& rounding, float* y,
                  const Arithmetic& arithmetic) {
  if (rounding.kind != Rounding::Kind::blocks) {
    const auto narrow = [&](Floats part) {
      return rounding.kind == Rounding::Kind::f16 ? to_half(part) : to_bfloat(part);
    };
    int i = 0;
    for (; i + kLanes <= width; i += kLanes) store(y + i, narrow(load<Floats>(x + i)));
    for (; i < width; i++) y[i] = narrow(splat(x[i]))[0];  // Logits have any width.
    return;
  }
  for (int first = 0; first < width; first += rounding.block) {
    const auto [factor, scale] = block_scaling(x + first, rounding, arithmetic);
    const float stored = rounding.half_scale ? to_half(scale) : scale;
    for (int i = first; i < first + rounding.block; i += kLanes) {
      store(y + i, to_floats(round_codes(load<Floats>(x + i) * factor, rounding)) * stored);
    }
  }
}

}  // namespace qdiff::QDIFF_ISA
