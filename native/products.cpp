// The stages that multiply by matrices: by whole ones, and by each token's experts.
#include <algorithm>
#include <utility>

#include "program.h"

namespace qdiff {
namespace {

// Routes may come from another engine's taps, so they can hold anything.
int expert_of(float id, int experts) { return id >= 0 ? int(std::min(id, experts - 1.f)) : 0; }

void copy_token(Quantized from, Quantized to, int columns) {
  for (int chunk = 0; chunk < ceil_div(columns, kChunk); chunk++) {
    const Quantized source = from.at(chunk, 0), target = to.at(chunk, 0);
    *target.pairs = *source.pairs, *target.bytes = *source.bytes, *target.scales = *source.scales;
  }
}

}  // namespace

size_t ops::Experts::token_bytes() const {
  const int columns = matmul.matrix.columns;
  return used() * (matmul.activation_bits ? ceil_div(columns, kChunk) * Quantized::kChunkBytes
                                          : columns * sizeof(float));
}

Product Program::product_of(const ops::MatMul& op, void* x, int tokens) const {
  const Matrix& matrix = op.matrix;
  return {matrix.data,
          matrix.rows,
          matrix.columns,
          tokens,
          data_or_null(op.bias),
          arithmetic_.floor,
          row(op.y, 0),
          nullptr,
          op.activation_bits ? Quantized::over(x, tokens, matrix.columns) : Quantized{},
          op.activation_bits == 16,
          static_cast<const float*>(x),
          op.weight_rounding,
          op.span,
          op.half_total};
}

void Program::queue(const ops::MatMul& op, const Product& product) {
  const FormatKernels& format = op.matrix.format;
  const int first = queued_.empty() ? 0 : queued_.back().end;
  queued_.push_back({product,
                     op.activation_bits ? format.multiply_integers : format.multiply_floats, first,
                     first + ceil_div(product.rows, kPanelRows)});
}

void Program::multiply_queued() {
  if (queued_.empty()) return;
  machine_->pool.run(queued_.back().end, [&](int panel) {
    const Queued& own = *std::partition_point(queued_.begin(), queued_.end(),
                                              [&](const Queued& x) { return x.end <= panel; });
    own.multiply(own.product, panel - own.first);
  });
  queued_.clear();
}

void Program::run(const std::vector<ops::MatMul>& matmuls) {
  for (const ops::MatMul& op : matmuls) {
    if (tokens(op.x)) queue(op, product_of(op, buffers_[op.x.buffer], tokens(op.x)));
  }
  multiply_queued();
}

// A counting sort of the step's slots by their experts.
void Program::sort_slots(const ops::Experts& op) {
  const int used = op.used(), count = tokens(op.routes);
  const auto each_slot = [&](auto visit) {
    for (int token = 0; token < count; token++) {
      const float* ids = row(op.routes, token);
      for (int i = 0; i < used; i++) visit(token * used + i, expert_of(ids[i], op.count));
    }
  };
  std::vector<int>&ends = sorted_.ends, &slots = sorted_.slots, &ranks = sorted_.ranks;
  ends.assign(op.count, 0), slots.resize(count * used), ranks.resize(count * used);
  each_slot([&](int, int expert) { ends[expert]++; });
  int first = 0;
  for (int& end : ends) first += std::exchange(end, first);
  each_slot([&](int slot, int expert) { slots[ranks[slot] = ends[expert]++] = slot; });
}

// Rounds one token's inputs into their sorted places. A row that its slots share is rounded once.
void Program::place_inputs(const ops::Experts& op, int token) {
  const ops::MatMul& matmul = op.matmul;
  const int used = op.used(), columns = matmul.matrix.columns;
  const bool shares = matmul.x.width == columns;
  const int* ranks = sorted_.ranks.data() + token * used;
  const auto floats = [&](int i) {
    return reinterpret_cast<float*>(slot_inputs_->data()) + size_t(ranks[i]) * columns;
  };
  const auto codes = [&](int i) {
    return Quantized::over(slot_inputs_->data(), int(sorted_.slots.size()), columns)
        .at(0, ranks[i]);
  };
  for (int i = 0; i < used; i++) {
    const float* x = row(matmul.x, token) + (shares ? 0 : i * columns);
    const bool repeats = shares && i;
    if (matmul.activation_bits && repeats) {
      copy_token(codes(0), codes(i), columns);
    } else if (matmul.activation_bits) {
      kernels_.quantize(x, columns, *op.rounding, codes(i), arithmetic_);
    } else if (op.rounding && !repeats) {
      kernels_.round(x, columns, *op.rounding, floats(i), arithmetic_);
    } else {
      std::copy_n(repeats ? floats(0) : x, columns, floats(i));
    }
  }
}

// Each expert that has slots is one ordinary product, on its own run of the sorted inputs.
void Program::run(const std::vector<ops::Experts>& stage) {
  const ops::Experts& op = stage.front();
  sort_slots(op);
  for_tokens(tokens(op.routes), [&](int token) { place_inputs(op, token); });
  for (const ops::Experts& each : stage) {
    const ops::MatMul& matmul = each.matmul;
    const Product all = product_of(matmul, slot_inputs_->data(), int(sorted_.slots.size()));
    const int rows = all.rows / op.count;
    for (int expert = 0, first = 0; expert < op.count; expert++) {
      // More than one turn only if a token names an expert twice.
      for (Product own = all; first < sorted_.ends[expert]; first += own.tokens) {
        own.weights = all.weights + size_t(expert) * rows * matmul.matrix.row_bytes;
        own.rows = rows, own.tokens = std::min(kStepTokens, sorted_.ends[expert] - first);
        own.places = sorted_.slots.data() + first;
        if (all.bias) own.bias = all.bias + expert * rows;
        if (matmul.activation_bits) {
          own.codes = all.codes.at(0, first);
        } else {
          own.floats = all.floats + size_t(first) * all.columns;
        }
        queue(matmul, own);
      }
    }
  }
  multiply_queued();
}

}  // namespace qdiff
