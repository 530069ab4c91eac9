// `Sampling.choose` of numerics/sampling.py, without sorting the row.
//
// Weights are whole numbers whose sum a double holds exactly, so they may be added in any order.
// A histogram by distance from the best logit shows in which bin a filter cuts, and only that
// bin's tokens are sorted.
#pragma once

#include <cstdlib>

#include "math.h"

namespace qdiff::QDIFF_ISA {

class Sampler {
 public:
  Sampler(const float* logits, int count, const Draw& draw, Candidate* scratch)
      : logits_(logits),
        count_(count),
        draw_(draw),
        candidates_(scratch),
        weights_(reinterpret_cast<float*>(scratch + count)),
        bins_(reinterpret_cast<int32_t*>(weights_ + count + kLanes)) {}

  int choose(bool allows_bans) {
    Floats highest = splat(-kInfinity);
    Ints bad{};
    const float lowest = allows_bans ? -kInfinity : -__FLT_MAX__;
    for (int i = 0; i < count_; i += kLanes) {
      const Floats x = logits_at(i, logits_[0]);
      highest = larger(x, highest);
      bad |= ~((x >= splat(lowest)) & (x < splat(kInfinity)));
    }
    const float best = largest_of(highest);
    if (sum_of(bad) || best == -kInfinity) return -1;
    if (draw_.steepness < 0) return first_with(best);

    weigh(best);
    if (draw_.top_k) {
      filter();
    } else if (draw_.top_p < 1) {
      filter_by_mass();
    }
    return pick();
  }

 private:
  static constexpr int kBinsPerOctave = 64, kBins = 34 * kBinsPerOctave;  // Beyond, weights are 0.
  static constexpr int kRun = 1024;
  using Doubles = Vector<double, kLanes / 2>;

  Floats logits_at(int first, float padding) const {
    if (first + kLanes <= count_) return load<Floats>(logits_ + first);
    Floats x = splat(padding);
    for (int i = first; i < count_; i++) x[i - first] = logits_[i];
    return x;
  }

  int first_with(float logit) const {
    int id = 0;
    while (!sum_of(logits_at(id, -kInfinity) == splat(logit))) id += kLanes;
    while (logits_[id] != logit) id++;
    return id;
  }

  void weigh(float best) {
    for (int i = 0; i < count_; i += kLanes) {
      const Floats x = flush((logits_at(i, best) - best) * draw_.steepness, 0x1p-32f);
      const Floats scaled = exp2(x) * 0x1p32f;
      store(weights_ + i, scaled < 0x1p23f ? scaled + 0x1p23f - 0x1p23f : scaled);
      const Floats bin = smaller(x * float(-kBinsPerOctave), splat(kBins - 1));
      store(bins_ + i, __builtin_convertvector(bin, Ints));
    }
    store(weights_ + count_, Floats{});
  }

  INLINE void add_weights(Doubles (&sums)[2], int first) const {
    for (int half = 0; half < 2; half++) {
      const float* weights = weights_ + first + half * kLanes / 2;
      sums[half] += __builtin_convertvector(load<Vector<float, kLanes / 2>>(weights), Doubles);
    }
  }

  // Finds the last token that top-p keeps. Those under `light` together weigh no more than it
  // drops, so the histogram may lack any of them. In a model's own logits they are nearly all.
  void filter_by_mass() {
    Doubles sums[2] = {};
    for (int i = 0; i < count_; i += kLanes) add_weights(sums, i);
    const double total = sum_of(sums[0] + sums[1]), target = __builtin_ceil(total * draw_.top_p);
    const Floats light = splat(float((total - target) / count_ * 0.99));
    double masses[kBins] = {};
    for (int first = 0; first < count_; first += kLanes) {
      if (!sum_of(load<Floats>(weights_ + first) >= light)) continue;
      UNROLL for (int i = first; i < first + kLanes; i++) masses[bins_[i]] += weights_[i];
    }
    cut(masses, masses, target);
  }

  // Finds the last token that top-k and top-p keep.
  void filter() {
    double masses[kBins] = {}, counts[kBins] = {}, total = 0, live = 0;
    for (int i = 0; i < count_; i++) masses[bins_[i]] += weights_[i];
    for (int i = 0; i < count_; i++) counts[bins_[i]] += weights_[i] > 0;
    for (int bin = 0; bin < kBins; bin++) total += masses[bin], live += counts[bin];
    if (draw_.top_k < live) total = cut(masses, counts, draw_.top_k);
    if (draw_.top_p < 1) cut(masses, masses, __builtin_ceil(total * draw_.top_p));
  }

  // Keeps the best tokens until their `measures` reach `target`, and returns their mass.
  double cut(const double* masses, const double* measures, double target) {
    int bin = 0, found = 0;
    double mass = 0;
    for (; measures[bin] < target; bin++) target -= measures[bin], mass += masses[bin];
    for (int first = 0; first < count_; first += kLanes) {
      if (!sum_of(load<Ints>(bins_ + first) == bin)) continue;
      for (int i = first; i < smaller(first + kLanes, count_); i++) {
        if (bins_[i] == bin && weights_[i] > 0) candidates_[found++] = {logits_[i], i};
      }
    }
    // Not `std::sort`, whose copies for several instruction sets the linker would merge.
    std::qsort(candidates_, found, sizeof(Candidate), [](const void* first, const void* second) {
      const auto a = load<Candidate>(first), b = load<Candidate>(second);
      return a.logit == b.logit ? a.id - b.id : a.logit > b.logit ? -1 : 1;
    });
    for (const Candidate* next = candidates_; target > 0; next++) {
      last_ = *next;
      mass += weights_[last_.id];
      target -= measures == masses ? weights_[last_.id] : 1;
    }
    return mass;
  }

  // Zeroes the weights of a run's tokens that a filter drops, and sums the rest.
  double keep(int first) {
    Ints ids;
    for (int i = 0; i < kLanes; i++) ids[i] = first + i;
    Doubles sums[2] = {};
    for (int i = first; i < smaller(first + kRun, count_); i += kLanes, ids += kLanes) {
      const Floats x = logits_at(i, 0), weights = load<Floats>(weights_ + i);
      const Ints ranks = (x > splat(last_.logit)) | ((x == splat(last_.logit)) & (ids <= last_.id));
      store(weights_ + i, Ints(weights) & ranks & (weights >= splat(draw_.least)) & (ids < count_));
      add_weights(sums, i);
    }
    return sum_of(sums[0] + sums[1]);
  }

  int pick() {
    double* runs = reinterpret_cast<double*>(candidates_);
    double total = 0;
    for (int first = 0; first < count_; first += kRun) total += runs[first / kRun] = keep(first);
    double left = double(uint64_t(__uint128_t(draw_.random) * uint64_t(total) >> 64));
    int id = 0;
    for (; runs[id / kRun] <= left; id += kRun) left -= runs[id / kRun];
    for (; weights_[id] <= left; id++) left -= weights_[id];
    return id;
  }

  const float* logits_;
  const int count_;
  const Draw draw_;
  Candidate* candidates_;
  float* weights_;
  int32_t* bins_;
  Candidate last_{-kInfinity, 0};
};

static int choose(const float* logits, int count, const Draw& draw, bool allows_bans,
                  Candidate* scratch) {
  return Sampler(logits, count, draw, scratch).choose(allows_bans);
}

}  // namespace qdiff::QDIFF_ISA
