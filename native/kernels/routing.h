// A mixture's router and its sum: the twins of `Route` and `Combine` in graph/experts.py.
#pragma once

#include "math.h"

namespace qdiff::QDIFF_ISA {

// Takes the largest of `merits` out, and returns its index: the lowest, of equal ones.
// `merits` is padded to whole vectors with minus infinity.
INLINE int take_best(float* merits, int count) {
  Floats top = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) top = larger(load<Floats>(merits + i), top);
  const float best = largest_of(top);
  int index = 0;
  while (index < count - 1 && merits[index] != best) index++;
  merits[index] = -kInfinity;
  return index;
}

// `routing.in_best_groups`.
static void keep_best_groups(float* merits, int experts, int groups, int used, int leaders) {
  const int size = experts / groups;
  float sums[kMaxExperts];
  for (float& sum : sums) sum = -kInfinity;
  for (int group = 0; group < groups; group++) {
    float first = -kInfinity, second = -kInfinity;
    for (int i = group * size; i < (group + 1) * size; i++) {
      second = larger(smaller(merits[i], first), second);
      first = larger(merits[i], first);
    }
    sums[group] = leaders == 2 ? first + second : first;
  }
  bool kept[kMaxExperts] = {};
  while (used--) kept[take_best(sums, groups)] = true;
  for (int i = 0; i < experts; i++) merits[i] = kept[i / size] ? merits[i] : -kInfinity;
}

// Integers: the fields below. Floats: each expert's scale, then its bias.
static void route(const RowCall& call) {
  struct Router {
    int32_t is_sigmoid, normalizes, groups, groups_used, leaders;
  };
  const auto router = load<Router>(call.integers);
  const int experts = call.input_widths[0], used = call.width / 2;
  const float *logits = call.inputs[0], *scales = call.floats, *bias = scales + experts;

  float merits[kMaxExperts], odds[kMaxExperts], top = -kInfinity;
  for (int i = 0; i < experts; i++) {
    require_finite(__builtin_fabsf(logits[i]), call.arithmetic);
    top = larger(merits[i] = logits[i], top);
  }
  for (int i = experts; i % kLanes; i++) merits[i] = -kInfinity;
  for (int i = 0; i < experts; i += kLanes) {
    const Floats x = load<Floats>(merits + i);
    store(odds + i, router.is_sigmoid ? sigmoid(x) : exp2((x - top) * kLog2E));
  }
  for (int i = 0; router.is_sigmoid && i < experts; i++) merits[i] = odds[i] + bias[i];
  if (router.groups > 1) {
    keep_best_groups(merits, experts, router.groups, router.groups_used, router.leaders);
  }

  float chosen = 0, all = 0;
  for (int slot = 0; slot < used; slot++) {
    const int expert = take_best(merits, experts);
    call.y[slot] = float(expert), chosen += odds[expert];
  }
  for (int i = 0; !router.normalizes && i < experts; i++) all += odds[i];
  const float divisor = router.normalizes ? chosen : router.is_sigmoid ? 1 : all;
  for (int slot = 0; slot < used; slot++) {
    const int expert = int(call.y[slot]);
    call.y[used + slot] = flush(odds[expert] / divisor * scales[expert], call.arithmetic.floor);
  }
}

static void combine(const RowCall& call) {
  const int used = call.input_widths[1] / 2, width = call.width;
  const float *slots = call.inputs[0], *weights = call.inputs[1] + used, *shared = call.inputs[2];
  const Floats gate = call.inputs[3] ? sigmoid(splat(*call.inputs[3])) : splat(1);
  for (int i = 0; i < width; i += kLanes) {
    Floats total{};
    for (int slot = 0; slot < used; slot++) {
      total += weights[slot] * load<Floats>(slots + slot * width + i);
    }
    if (shared) total += load<Floats>(shared + i) * gate;
    store(call.y + i, flush(total, call.arithmetic.floor));
  }
}

}  // namespace qdiff::QDIFF_ISA
