#include "program.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace qdiff {
namespace {

constexpr int kTilesPerTask = 4, kChannelsPerTask = 512;

const Kernels& find_kernels(const std::string& isa) {
  for (const Kernels* kernels : usable_kernels()) {
    if (kernels->name == isa) return *kernels;
  }
  throw std::invalid_argument("this CPU lacks " + isa);
}

template <class Entry>
const Entry& find_named(const Entry* table, int count, const std::string& name) {
  for (int i = 0; i < count; i++) {
    if (table[i].name == name) return table[i];
  }
  throw std::invalid_argument("no kernels for " + name);
}

// The pages that a segment reads and writes.
int pages_of(const Segment& segment) { return (segment.start + segment.tokens - 1) / kTile + 1; }

RowCall call_of(const ops::Row& op, float* y, const Arithmetic& arithmetic) {
  return {
      {},        {}, y, op.y.width, op.integers.data(), int(op.integers.size()), op.floats.data(),
      arithmetic};
}

}  // namespace

Machine::Machine(const std::string& isa, int threads) : kernels(find_kernels(isa)), pool(threads) {}

const FormatKernels& Machine::format(const std::string& name) const {
  return find_named(kernels.formats, kernels.format_count, name);
}

Matrix::Matrix(const Machine& machine, const std::string& name, int rows, int columns,
               std::shared_ptr<Memory> pages, size_t offset)
    : format(machine.format(name)),
      rows(rows),
      columns(columns),
      row_bytes(size_t(columns / format.block) * format.block_bytes),
      file_row_bytes(size_t(columns / format.block) * format.file_block_bytes),
      memory(std::move(pages)),
      data(memory->data() + offset) {}

void Matrix::pack(Machine& machine, int first_row, int count, const uint8_t* from) const {
  std::lock_guard lock(machine.busy);
  machine.pool.run(ceil_div(count, kPanelRows), [&](int panel) {
    const int row = panel * kPanelRows;
    format.pack(from + row * file_row_bytes, std::min(kPanelRows, count - row), columns,
                data + (first_row + row) * row_bytes);
  });
}

ops::Row::Row(const Machine& machine, const std::string& name, std::vector<Value> inputs, Value y,
              std::vector<int32_t> integers, std::vector<float> floats)
    : kernel(&find_named(machine.kernels.rows, machine.kernels.row_count, name)),
      inputs(std::move(inputs)),
      y(y),
      integers(std::move(integers)),
      floats(std::move(floats)) {
  if (this->inputs.size() > kMaxRowInputs) throw std::invalid_argument("too many inputs");
}

Program::Program(std::shared_ptr<Machine> machine, bool exact, int external,
                 const std::vector<size_t>& token_bytes, std::vector<Stage> stages)
    : machine_(std::move(machine)),
      kernels_(machine_->kernels),
      stages_(std::move(stages)),
      buffers_(external),
      arithmetic_{exact ? kFloor : 0, &overflowed_} {
  for (size_t bytes : token_bytes) {
    owned_.push_back(std::make_unique<Memory>(bytes * kStepTokens));
    buffers_.push_back(owned_.back()->data());
  }
  size_t token_room = 0;
  for (const Stage& stage : stages_) {
    const auto* experts = std::get_if<std::vector<ops::Experts>>(&stage);
    if (experts) token_room = std::max(token_room, experts->front().token_bytes());
  }
  slot_inputs_ = std::make_unique<Memory>(token_room * kStepTokens);
}

bool Program::run(const std::vector<void*>& external, const Blocks* pages, const Blocks* states,
                  std::vector<Segment> segments) {
  std::lock_guard lock(machine_->busy);
  const DefaultFloats floats;
  tokens_ = wanted_ = 0;
  addresses_.clear();
  for (const Segment& segment : segments) {
    const auto& [own, state, start, tokens, wanted] = segment;
    if (start < 0 || tokens < 1 || tokens > kStepTokens - tokens_ || wanted < 0 ||
        wanted > tokens) {
      throw std::invalid_argument("a segment does not fit its step");
    }
    tokens_ += tokens, wanted_ += wanted;
    if (!pages) continue;
    for (int i = 0; i < pages_of(segment); i++) addresses_.push_back(pages->block(own.at(i)));
  }
  addresses_.push_back(addresses_.empty() ? nullptr : addresses_.back());
  segments_ = std::move(segments), pages_ = pages, states_ = states;
  std::copy(external.begin(), external.end(), buffers_.begin());
  overflowed_ = false;
  for (const Stage& stage : stages_) std::visit([this](const auto& work) { run(work); }, stage);
  return !overflowed_;
}

void Program::run(const ops::Chain& chain) {
  const int count = tokens(std::visit([](const auto& op) { return op.y; }, chain.front()));
  for_tokens(count, [&](int token) {
    for (const auto& step : chain) std::visit([&](const auto& op) { run(op, token); }, step);
  });
}

void Program::run(const ops::Row& op, int token) {
  RowCall call = call_of(op, row(op.y, token), arithmetic_);
  for (size_t i = 0; i < op.inputs.size(); i++) {
    call.inputs[i] = row(op.inputs[i], token);
    call.input_widths[i] = op.inputs[i].width;
  }
  op.kernel->run(call);
}

void Program::run(const ops::Round& op, int token) {
  if (op.integers) {
    kernels_.quantize(row(op.x, token), op.x.width, op.rounding, quantized(op.y).at(0, token),
                      arithmetic_);
  } else {
    kernels_.round(row(op.x, token), op.x.width, op.rounding, row(op.y, token), arithmetic_);
  }
}

void Program::run(const ops::Last& op) {
  int end = 0, kept = 0;
  for (const Segment& segment : segments_) {
    end += segment.tokens;
    std::copy(row(op.x, end - segment.wanted), row(op.x, end), row(op.y, kept));
    kept += segment.wanted;
  }
}

void Program::find_runs(std::initializer_list<Value> inputs, Value y, int state,
                        size_t state_floats) {
  if (!states_) throw std::invalid_argument("a recurrence needs a state");
  const size_t offset = states_->offset(state, state_floats * sizeof(float));
  runs_.clear();
  int first = 0;
  for (const Segment& segment : segments_) {
    auto* own = reinterpret_cast<float*>(states_->block(segment.state) + offset);
    Run& run = runs_.emplace_back(Run{{}, row(y, first), own, segment.tokens, segment.start == 0});
    std::transform(inputs.begin(), inputs.end(), run.inputs,
                   [&](Value x) { return row(x, first); });
    first += segment.tokens;
  }
}

void Program::run(const ops::Convolve& op) {
  Convolution shape = op.shape;
  shape.weights = op.weights.data(), shape.bias = data_or_null(op.bias);
  find_runs({op.x}, op.y, op.state, size_t(shape.taps - 1) * shape.channels);
  const int strips = ceil_div(shape.channels, kChannelsPerTask);
  machine_->pool.run(int(runs_.size()) * strips, [&](int task) {
    const int first = task % strips * kChannelsPerTask;
    const int end = std::min(shape.channels, first + kChannelsPerTask);
    kernels_.convolve(shape, runs_[task / strips], first, end, arithmetic_);
  });
}

void Program::run(const ops::Scan& op) {
  ScanShape shape = op.shape;
  shape.skip = data_or_null(op.skip);
  find_runs({op.x, op.decays, op.betas}, op.y, op.state, size_t(op.y.width) * shape.key_size);
  machine_->pool.run(int(runs_.size()) * shape.heads, [&](int task) {
    kernels_.scan(shape, runs_[task / shape.heads], task % shape.heads, arithmetic_);
  });
}

void Program::run(const ops::Attention& op) {
  std::optional<RowCall> cap;
  AttentionShape shape = op.shape;
  shape.sinks = data_or_null(op.sinks);
  if (op.cap) shape.cap = &cap.emplace(call_of(*op.cap, nullptr, arithmetic_));
  const AttentionKernels& kernels = kernels_.attention[int(op.type)];
  Pool& pool = machine_->pool;

  if (!pages_) throw std::invalid_argument("attention needs a cache");
  const size_t tile_bytes = kernels.tile_bytes(shape.head_size);
  const size_t layer = pages_->offset(op.layer, shape.kv_heads * tile_bytes);

  queries_.clear();
  int first_token = 0;
  uint8_t* const* pages = addresses_.data();
  for (const Segment& segment : segments_) {
    const auto store = [&](int head) {
      for (int i = 0, at = head * shape.head_size; i < segment.tokens; i++) {
        const int position = segment.start + i;
        kernels.store(pages[position / kTile] + layer + head * tile_bytes, shape.head_size,
                      position % kTile, row(op.k, first_token + i) + at,
                      row(op.v, first_token + i) + at, arithmetic_);
      }
    };
    if (segment.tokens > kTokensPerTask) {
      pool.run(shape.kv_heads, store);
    } else {
      for (int head = 0; head < shape.kv_heads; head++) store(head);
    }

    const int count = segment.tokens * shape.group();
    for (int head = 0; head < shape.kv_heads; head++) {
      for (int first = 0; first < count; first += kQueryBlock) {
        queries_.push_back({&shape, pages, layer + head * tile_bytes, head, segment.start, first,
                            std::min(kQueryBlock, count - first), row(op.q, first_token),
                            row(op.y, first_token)});
      }
    }
    first_token += segment.tokens, pages += pages_of(segment);
  }

  const int tasks = int(queries_.size());
  const bool uneven = tasks % pool.threads() && tasks < 4 * pool.threads();
  if (tokens_ == 1 && uneven && segments_[0].start >= kTilesPerTask * kTile) {
    return attend_by_tiles(op, shape);
  }
  pool.run(tasks, [&](int task) { kernels.attend(queries_[task], arithmetic_); });
}

// One token, deep in its context, with too few heads to keep the threads busy.
void Program::attend_by_tiles(const ops::Attention& op, const AttentionShape& shape) {
  const AttentionKernels& kernels = kernels_.attention[int(op.type)];
  const int position = segments_[0].start, first_tile = shape.first_seen(position) / kTile;
  const int tiles = position / kTile + 1 - first_tile, runs = ceil_div(tiles, kTilesPerTask);
  shares_.resize(size_t(shape.heads) * tiles * shape.share_floats());
  const auto share = [&](int head, int tile) {
    return shares_.data() + (size_t(head) * tiles + tile) * shape.share_floats();
  };
  machine_->pool.run(int(queries_.size()) * runs, [&](int task) {
    const Queries& queries = queries_[task / runs];
    const int from = task % runs * kTilesPerTask, to = std::min(tiles, from + kTilesPerTask);
    float* out = share(queries.kv_head * shape.group() + queries.first, from);
    kernels.share_tiles(queries, first_tile + from, first_tile + to, tiles, out, arithmetic_);
  });
  machine_->pool.run(shape.heads, [&](int head) {
    kernels.join_tiles(share(head, 0), tiles, shape, head, row(op.y, 0) + head * shape.head_size,
                       arithmetic_);
  });
}

}  // namespace qdiff
