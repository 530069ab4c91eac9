// The Python face of the executor. Only backends/cpu/ calls it, and that checks shapes first.
#include "binding.h"  // Python's header must come first.

#include <chrono>
#include <thread>

#include "program.h"

using namespace qdiff;
using python::Array;
using python::method;
using python::Module;
using python::to_python;

namespace {

// Releases the GIL. Python ends a daemon thread that wants it back after exit has begun, by
// unwinding its stack. That would abort in a destructor, so here the thread sleeps.
class Unlocked {
 public:
  Unlocked() : state_(PyEval_SaveThread()) {}
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }

 private:
  PyThreadState* state_;
};

// `DefaultFloats` for a `with` block.
struct FloatScope {
  void enter() { floats.emplace(); }
  void exit(PyObject*, PyObject*, PyObject*) { floats.reset(); }

  std::optional<DefaultFloats> floats;
};

using Floats = Array<const float, 1>;

// A vector of weights, padded with zeros to `multiple`.
std::vector<float> floats(Floats values, int multiple) {
  std::vector<float> copy(values.data(), values.data() + values.size());
  copy.resize(ceil_div(int(copy.size()), multiple) * multiple);
  return copy;
}

template <class Field>
Field kept(Field field) {
  return field;
}
std::vector<float> kept(Floats values) { return floats(values, 1); }

template <class T, class... Arguments>
std::shared_ptr<T> constructed(Arguments... arguments) {
  return std::make_shared<T>(std::forward<Arguments>(arguments)...);
}

template <class T, class... Fields>
std::shared_ptr<T> from_fields(Fields... fields) {
  return std::make_shared<T>(T{kept(std::move(fields))...});
}

// Binds a plain struct, built from its fields in order. Python's None is an empty `optional`.
template <class T, class... Fields>
void record(Module& module, const char* name) {
  module.add_class<T, from_fields<T, Fields...>>(name);
}

std::shared_ptr<ops::Row> new_row(const Machine& machine, const std::string& kernel,
                                  std::vector<Value> inputs, Value y, std::vector<int32_t> integers,
                                  Floats values) {
  return std::make_shared<ops::Row>(machine, kernel, inputs, y, integers, floats(values, 1));
}

std::shared_ptr<ops::MatMul> new_matmul(Value x, Value y, const Matrix& matrix, Floats bias,
                                        int bits, WeightRounding rounding, int span,
                                        bool half_total) {
  if (!(bits ? matrix.format.multiply_integers : matrix.format.multiply_floats) || span < 1) {
    throw std::invalid_argument("no kernel takes these weights with these activations");
  }
  return std::make_shared<ops::MatMul>(
      ops::MatMul{x, y, matrix, floats(bias, kPanelRows), bits, rounding, span, half_total});
}

int block_bytes(const Machine& machine, const std::string& format) {
  return machine.format(format).block_bytes;
}

void load_grid(const Machine& machine, const std::string& name, Array<const int8_t, 2> codes) {
  const FormatKernels& format = machine.format(name);
  if (!format.load_grid || codes.size() != size_t(format.grid_bytes)) {
    throw std::invalid_argument("this is not the format's grid");
  }
  format.load_grid(codes.data());
}

// The best rate, in bytes a second, at which the machine's threads read `bytes` of memory.
double read_rate(Machine& machine, size_t bytes) {
  constexpr size_t kPiece = 1 << 20;
  const Unlocked unlocked;
  const Memory memory(bytes);
  std::memset(memory.data(), 1, bytes);
  std::lock_guard lock(machine.busy);
  double best = 0;
  for (int pass = 0; pass < 8; pass++) {
    const auto start = std::chrono::steady_clock::now();
    machine.pool.run(int(bytes / kPiece),
                     [&](int i) { machine.kernels.read(memory.data() + i * kPiece, kPiece); });
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    best = std::max(best, bytes / kPiece * kPiece / took.count());
  }
  return best;
}

std::vector<int> choose(Machine& machine, Array<const float, 2> logits, const std::string& packed,
                        bool allows_bans) {
  const size_t rows = logits.shape(0), count = logits.shape(1);
  if (!count || packed.size() != rows * sizeof(Draw)) throw std::invalid_argument("a row, a draw");
  std::vector<Draw> draws(rows);
  std::copy_n(packed.c_str(), packed.size(), reinterpret_cast<char*>(draws.data()));
  std::vector<int> tokens(rows);
  const Unlocked unlocked;
  std::lock_guard lock(machine.busy);
  const DefaultFloats floats;
  const size_t shares = std::min(rows, size_t(machine.pool.threads())), each = 2 * count + 64;
  machine.scratch.resize(std::max(machine.scratch.size(), shares * each));
  machine.pool.run(int(shares), [&](int share) {
    for (size_t row = share; row < rows; row += shares) {
      tokens[row] = machine.kernels.choose(logits.data() + row * count, int(count), draws[row],
                                           allows_bans, machine.scratch.data() + share * each);
    }
  });
  return tokens;
}

void pack(const Matrix& matrix, Machine& machine, int first, Array<const uint8_t, 2> rows) {
  const int count = int(rows.shape(0));
  if (first % kPanelRows || first + count > matrix.rows || rows.shape(1) != matrix.file_row_bytes) {
    throw std::invalid_argument("these rows do not fit the matrix");
  }
  const Unlocked unlocked;
  matrix.pack(machine, first, count, rows.data());
}

bool run(Program& program, const std::vector<Array<const float, 2>>& inputs,
         const std::vector<Array<float, 2>>& outputs, const Blocks* pages, const Blocks* states,
         std::vector<std::tuple<std::vector<int>, int, int, int, int>> parts) {
  std::vector<void*> external;
  for (const auto& input : inputs) external.push_back(const_cast<float*>(input.data()));
  for (const auto& output : outputs) external.push_back(output.data());
  std::vector<Segment> segments;
  for (auto& [own, state, start, tokens, wanted] : parts) {
    segments.push_back({std::move(own), state, start, tokens, wanted});
  }
  const Unlocked unlocked;
  return program.run(external, pages, states, std::move(segments));
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  return python::guarded([] {
    std::vector<const char*> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });
}

void bind_constants(Module& m) {
  m.add("STEP_TOKENS", to_python(kStepTokens));
  m.add("PANEL_ROWS", to_python(kPanelRows));
  m.add("MAX_HEAD_SIZE", to_python(kMaxHeadSize));
  m.add("MAX_INSTRUCTIONS", to_python(kMaxInstructions));
#define QDIFF_NAME(name) #name,
  m.add("PRIMITIVES", to_python(std::vector<const char*>{QDIFF_PRIMITIVES(QDIFF_NAME)}));
  m.add("QUANTIZED_CHUNK_BYTES", to_python(Quantized::kChunkBytes));
  m.add("COMPILER", to_python(QDIFF_COMPILER));
}

void bind_roundings(Module& m) {
  using Kind = Rounding::Kind;
  using From = Rounding::FromExtreme;
  using Totals = Rounding::Totals;
  m.add_enum<Kind>("RoundingKind",
                   {{"f16", Kind::f16}, {"bf16", Kind::bf16}, {"blocks", Kind::blocks}});
  m.add_enum<From>("FromExtreme",
                   {{"scale", From::scale}, {"factor", From::factor}, {"both", From::both}});
  m.add_enum<Totals>("Totals", {{"codes", Totals::codes},
                                {"half", Totals::half},
                                {"half-operands", Totals::half_operands},
                                {"inputs", Totals::inputs}});
  m.add_enum<WeightRounding>("WeightRounding", {{"none", WeightRounding::none},
                                                {"f16", WeightRounding::f16},
                                                {"f16-nibbles", WeightRounding::f16_nibbles}});
  m.add_enum<CacheType>(
      "CacheType", {{"exact", CacheType::exact}, {"f32", CacheType::f32}, {"f16", CacheType::f16}});
  record<Rounding, Kind, int, int, bool, From, bool, bool, Totals>(m, "Rounding");
}

void bind_operations(Module& m) {
  record<Value, int, int, bool>(m, "Value");
  record<AttentionShape, int, int, int, float, int>(m, "AttentionShape");
  record<ops::Round, Value, Value, Rounding, bool>(m, "Round");
  record<ops::Last, Value, Value>(m, "Last");
  record<ops::Attention, Value, Value, Value, Value, int, AttentionShape, CacheType, Floats,
         std::optional<ops::Row>>(m, "Attention");
  record<ops::Experts, ops::MatMul, Value, int, std::optional<Rounding>>(m, "Experts");
  record<Convolution, int, int, bool>(m, "Convolution");
  record<ops::Convolve, Value, Value, int, Convolution, Floats, Floats>(m, "Convolve");
  record<ScanShape, int, int, int, int, bool, bool, float, float>(m, "ScanShape");
  record<ops::Scan, Value, Value, Value, Value, int, ScanShape, Floats>(m, "Scan");
  m.add_class<ops::Row, new_row>("Row");
  m.add_class<ops::MatMul, new_matmul>("MatMul");
}

void bind_executor(Module& m) {
  using Sizes = const std::vector<size_t>&;
  using Text = const std::string&;
  m.add_class<Machine, constructed<Machine, Text, int>>(
      "Machine", {method<block_bytes>("block_bytes"), method<load_grid>("load_grid"),
                  method<choose>("choose"), method<read_rate>("read_rate")});
  m.add_class<Memory, constructed<Memory, size_t>>("Memory");
  m.add_class<Blocks, constructed<Blocks, Sizes>>(
      "Blocks", {method<&Blocks::reserve>("reserve"), method<&Blocks::copy>("copy")});
  m.add_class<FloatScope, constructed<FloatScope>>(
      "DefaultFloats",
      {method<&FloatScope::enter>("__enter__"), method<&FloatScope::exit>("__exit__")});
  m.add_class<Matrix,
              constructed<Matrix, const Machine&, Text, int, int, std::shared_ptr<Memory>, size_t>>(
      "Matrix", {method<pack>("pack")});
  m.add_class<Program,
              constructed<Program, std::shared_ptr<Machine>, bool, int, Sizes, std::vector<Stage>>>(
      "Program", {method<run>("run")});
}

}  // namespace

PyMODINIT_FUNC PyInit__native() {
  static PyMethodDef functions[] = {{"instruction_sets", instruction_sets, METH_NOARGS, {}}, {}};
  static PyModuleDef definition{
      PyModuleDef_HEAD_INIT, "qdiff._native", {}, -1, functions, {}, {}, {}, {}};
  return python::guarded([] {
    Module module(definition);
    bind_constants(module);
    bind_roundings(module);
    bind_operations(module);
    bind_executor(module);
    return std::move(module.object);
  });
}
