// The operations on one token's row. `exact` and float32 differ only in their floor.
#pragma once

#include "math.h"

namespace qdiff::QDIFF_ISA {

static void norm(const float* x, const float* weight, int size, float epsilon, int width, float* y,
                 const Arithmetic& arithmetic) {
  const float floor = arithmetic.floor;
  for (int first = 0; first < width; first += size) {
    const float mean = sum_of_squares(x + first, size) / float(size);
    require_finite(mean, arithmetic);
    const float inverse = 1 / __builtin_sqrtf(mean + epsilon);
    for (int i = 0; i < size; i += kLanes) {
      const Floats normal = load<Floats>(x + first + i) * inverse;
      store(y + first + i, flush(normal * load<Floats>(weight + i), floor));
    }
  }
}

static void rope(const float* x, const float* angles, int head_size, bool neighbours, int width,
                 float* y, const Arithmetic& arithmetic) {
  // Each value becomes itself times a cosine, plus its partner times a signed sine.
  float cosines[kMaxHeadSize], sines[kMaxHeadSize];
  const int half = head_size / 2;
  for (int pair = 0; pair < half; pair++) {
    const int first = neighbours ? 2 * pair : pair, second = first + (neighbours ? 1 : half);
    cosines[first] = cosines[second] = angles[pair];
    sines[first] = -angles[half + pair];
    sines[second] = angles[half + pair];
  }
  const float floor = arithmetic.floor;
  for (int head = 0; head < width; head += head_size) {
    for (int i = 0; i < head_size; i += kLanes) {
      const Floats own = load<Floats>(x + head + i);
      const auto couples = Vector<uint64_t, kLanes / 2>(own);
      const Floats partner = neighbours ? Floats(couples << 32 | couples >> 32)
                                        : load<Floats>(x + head + (i < half ? i + half : i - half));
      const Floats turned = own * load<Floats>(cosines + i) + partner * load<Floats>(sines + i);
      store(y + head + i, flush(turned, floor));
    }
  }
}

static void gate(const float* x, const float* up, bool gelu, int width, float* y,
                 const Arithmetic& arithmetic) {
  const float floor = arithmetic.floor;
  for (int i = 0; i < width; i += kLanes) {
    const Floats part = load<Floats>(x + i);
    const Floats slope = gelu ? 2.3022082f + 0.10294324f * (part * part) : splat(kLog2E);
    store(y + i, flush(part / (1.0f + exp2(-(part * slope))) * load<Floats>(up + i), floor));
  }
}

static void add(const float* a, const float* b, int width, float* y, const Arithmetic& arithmetic) {
  const float floor = arithmetic.floor;
  for (int i = 0; i < width; i += kLanes) {
    store(y + i, flush(load<Floats>(a + i) + load<Floats>(b + i), floor));
  }
}

}  // namespace qdiff::QDIFF_ISA
