// The operations on one token's row. `exact` and float32 differ only in their floor.
#pragma once

#include "math.h"
#include "pointwise.h"
#include "routing.h"

namespace qdiff::QDIFF_ISA {

// Integers: the run. Floats: the epsilon, then the weight.
static void norm(const RowCall& call) {
  const float *x = call.inputs[0], *weight = call.floats + 1;
  const float epsilon = call.floats[0], floor = call.arithmetic.floor;
  const int size = call.integers[0], width = call.width;
  float* y = call.y;
  for (int first = 0; first < width; first += size) {
    const float mean = sum_of_squares(x + first, size) / float(size);
    require_finite(mean, call.arithmetic);
    const float inverse = 1 / __builtin_sqrtf(mean + epsilon);
    for (int i = 0; i < size; i += kLanes) {
      const Floats normal = load<Floats>(x + first + i) * inverse;
      store(y + first + i, flush(normal * load<Floats>(weight + i), floor));
    }
  }
}

// Integers: the size of a head, and whether its pairs are neighbours.
static void rope(const RowCall& call) {
  const float *x = call.inputs[0], *angles = call.inputs[1], floor = call.arithmetic.floor;
  const int head_size = call.integers[0], neighbours = call.integers[1], width = call.width;
  float* y = call.y;
  // Each value becomes itself times a cosine, plus its partner times a signed sine.
  float cosines[kMaxHeadSize], sines[kMaxHeadSize];
  const int rotated = call.input_widths[1], half = rotated / 2;
  for (int pair = 0; pair < half; pair++) {
    const int first = neighbours ? 2 * pair : pair, second = first + (neighbours ? 1 : half);
    cosines[first] = cosines[second] = angles[pair];
    sines[first] = -angles[half + pair];
    sines[second] = angles[half + pair];
  }
  const int in_vectors = half % kLanes ? 0 : rotated;
  for (int head = 0; head < width; head += head_size) {
    for (int i = in_vectors; i < rotated; i++) {
      const float partner = x[head + (neighbours ? i ^ 1 : i < half ? i + half : i - half)];
      y[head + i] = flush(x[head + i] * cosines[i] + partner * sines[i], floor);
    }
    for (int i = rotated; i < head_size; i++) y[head + i] = x[head + i];
    for (int i = 0; i < in_vectors; i += kLanes) {
      const Floats own = load<Floats>(x + head + i);
      const auto couples = Vector<uint64_t, kLanes / 2>(own);
      const Floats partner = neighbours ? Floats(couples << 32 | couples >> 32)
                                        : load<Floats>(x + head + (i < half ? i + half : i - half));
      const Floats turned = own * load<Floats>(cosines + i) + partner * load<Floats>(sines + i);
      store(y + head + i, flush(turned, floor));
    }
  }
}

// Integers: the columns.
static void gather(const RowCall& call) {
  const int split = call.input_widths[0];
  for (int i = 0; i < call.width; i++) {
    const int at = call.integers[i];
    call.y[i] = at < 0 ? 0 : at < split ? call.inputs[0][at] : call.inputs[1][at - split];
  }
}

// backends/cpu/rows.py gives each its integers and floats.
constexpr RowKernel kRowKernels[] = {
    {"pointwise", pointwise}, {"norm", norm},   {"rope", rope},
    {"gather", gather},       {"route", route}, {"combine", combine},
};

}  // namespace qdiff::QDIFF_ISA
