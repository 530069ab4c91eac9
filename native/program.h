// The executor: a graph's operations in stages, each of which is one job for the pool.
// backends/cpu/plan.py plans the stages and the buffers.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "blocks.h"
#include "kernels/interface.h"
#include "platform.h"
#include "pool.h"

namespace qdiff {

// Threads, and one instruction set's kernels.
struct Machine {
  Machine(const std::string& isa, int threads);
  const FormatKernels& format(const std::string& name) const;

  const Kernels& kernels;
  Pool pool;
  std::mutex busy;
  std::vector<Candidate> scratch;  // The sampler's.
};

// Weights in the kernels' layout, in memory that they share with the rest of a graph's.
struct Matrix {
  Matrix(const Machine&, const std::string& format, int rows, int columns, std::shared_ptr<Memory>,
         size_t offset);
  void pack(Machine&, int first_row, int count, const uint8_t* rows) const;

  const FormatKernels& format;
  int rows, columns;
  size_t row_bytes, file_row_bytes;
  std::shared_ptr<Memory> memory;
  uint8_t* data;
};

// A value's buffer, its width, and whether it holds only the wanted tokens.
struct Value {
  int buffer, width;
  bool narrow;
};

namespace ops {

// Any operation of kernels/rows.h.
struct Row {
  Row(const Machine&, const std::string& kernel, std::vector<Value> inputs, Value y,
      std::vector<int32_t> integers, std::vector<float> floats);

  const RowKernel* kernel;
  std::vector<Value> inputs;
  Value y;
  std::vector<int32_t> integers;
  std::vector<float> floats;
};
struct Round {
  Value x, y;
  Rounding rounding;
  bool integers;
};
struct Last {
  Value x, y;
};
struct MatMul {
  Value x, y;
  Matrix matrix;
  std::vector<float> bias;
  int activation_bits;  // 8 or 16, or 0 for floats.
  WeightRounding weight_rounding;
  int span;
  bool half_total;
};
struct Experts {
  MatMul matmul;  // With all the experts' rows.
  Value routes;
  int count;
  std::optional<Rounding> rounding;

  int used() const { return routes.width / 2; }
  size_t token_bytes() const;  // Of its slots' rounded inputs.
};
struct Attention {
  Value q, k, v, y;
  int layer;
  AttentionShape shape;
  CacheType type;
  std::vector<float> sinks;
  std::optional<Row> cap;
};
struct Convolve {
  Value x, y;
  int state;
  Convolution shape;
  std::vector<float> weights, bias;
};
struct Scan {
  Value x, decays, betas, y;
  int state;
  ScanShape shape;
  std::vector<float> skip;
};

using Chain = std::vector<std::variant<Row, Round>>;

}  // namespace ops

// Row operations run as a chain on each token. Products in a stage do not depend on each other,
// and those by expert share their input, its rounding and their routes.
using Stage = std::variant<ops::Chain, std::vector<ops::MatMul>, std::vector<ops::Experts>,
                           ops::Attention, ops::Convolve, ops::Scan, ops::Last>;

struct Segment {
  std::vector<int> pages;
  int state, start, tokens, wanted;
};

inline const float* data_or_null(const std::vector<float>& values) {
  return values.empty() ? nullptr : values.data();
}

class Program {
 public:
  // The first `external` buffers are the caller's. The others hold `token_bytes` for each token.
  Program(std::shared_ptr<Machine>, bool exact, int external,
          const std::vector<size_t>& token_bytes, std::vector<Stage>);
  Program(const Program&) = delete;

  // Returns false if a value that had to be rounded was not finite.
  bool run(const std::vector<void*>& external, const Blocks* pages, const Blocks* states,
           std::vector<Segment>);

 private:
  static constexpr int kTokensPerTask = 4;  // Of row operations. Fewer are quicker on one thread.

  void run(const ops::Chain&);
  void run(const std::vector<ops::MatMul>&);
  void run(const std::vector<ops::Experts>&);
  void run(const ops::Attention&);
  void run(const ops::Convolve&);
  void run(const ops::Scan&);
  void run(const ops::Last&);
  void run(const ops::Row&, int token);
  void run(const ops::Round&, int token);
  void attend_by_tiles(const ops::Attention&, const AttentionShape&);
  void find_runs(std::initializer_list<Value> inputs, Value y, int state, size_t state_floats);

  Product product_of(const ops::MatMul&, void* x, int tokens) const;
  void queue(const ops::MatMul&, const Product&);
  void multiply_queued();
  void sort_slots(const ops::Experts&);
  void place_inputs(const ops::Experts&, int token);

  template <class Work>
  void for_tokens(int count, const Work& work) {
    machine_->pool.run(ceil_div(count, kTokensPerTask), [&](int task) {
      const int first = task * kTokensPerTask;
      for (int i = first; i < std::min(count, first + kTokensPerTask); i++) work(i);
    });
  }

  int tokens(Value value) const { return value.narrow ? wanted_ : tokens_; }
  float* row(Value value, int token) const {
    return static_cast<float*>(buffers_[value.buffer]) + size_t(token) * value.width;
  }
  Quantized quantized(Value value) const {
    return Quantized::over(buffers_[value.buffer], tokens(value), value.width);
  }

  std::shared_ptr<Machine> machine_;
  const Kernels& kernels_;
  std::vector<Stage> stages_;
  std::vector<std::unique_ptr<Memory>> owned_;
  std::vector<void*> buffers_;
  std::unique_ptr<Memory> slot_inputs_;  // Those of `Experts`, rounded, in the order of `sorted_`.
  std::atomic<bool> overflowed_{false};
  Arithmetic arithmetic_;

  // The current step, and lists whose room is kept between steps.
  std::vector<Segment> segments_;
  const Blocks *pages_ = nullptr, *states_ = nullptr;
  std::vector<uint8_t*> addresses_;  // Each segment's `Queries::pages`, end to end.
  int tokens_ = 0, wanted_ = 0;
  struct Queued {
    Product product;
    void (*multiply)(const Product&, int panel);
    int first, end;  // Its panels, among those of the queue.
  };
  std::vector<Queued> queued_;
  struct {
    std::vector<int> ends;   // Where each expert's slots end in `slots`.
    std::vector<int> slots;  // In the order of their experts.
    std::vector<int> ranks;  // Each slot's place in `slots`.
  } sorted_;
  std::vector<Run> runs_;
  std::vector<Queries> queries_;
  std::vector<float> shares_;
};

}  // namespace qdiff
