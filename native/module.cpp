// The Python face of the executor. Only backends/cpu/ calls it, and that checks shapes first.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <cstring>
#include <thread>

#include "program.h"

namespace nb = nanobind;
using namespace qdiff;

namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

// Releases the GIL. Python ends a daemon thread that wants it back after exit has begun, by
// unwinding its stack. That aborts under `nb::gil_scoped_release`, so here the thread sleeps.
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

// Binds a plain struct, built from its fields in order. Python's None is an empty `optional`.
template <class T, class... Fields>
void record(nb::module_& module, const char* name) {
  nb::class_<T>(module, name)
      .def(
          "__init__", [](T* self, Fields... fields) { new (self) T{kept(std::move(fields))...}; },
          (void(sizeof(Fields)), nb::arg().none())...);
}

// The best rate, in bytes a second, at which the machine's threads read `bytes` of memory.
double read_rate(Machine& machine, size_t bytes) {
  constexpr size_t kPiece = 1 << 20;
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

std::vector<int> choose(Machine& machine, Array<const float, 2> logits, const nb::bytes& packed,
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

void bind_roundings(nb::module_& m) {
  nb::enum_<Rounding::Kind>(m, "RoundingKind")
      .value("f16", Rounding::Kind::f16)
      .value("bf16", Rounding::Kind::bf16)
      .value("blocks", Rounding::Kind::blocks);
  nb::enum_<Rounding::FromExtreme>(m, "FromExtreme")
      .value("scale", Rounding::FromExtreme::scale)
      .value("factor", Rounding::FromExtreme::factor)
      .value("both", Rounding::FromExtreme::both);
  nb::enum_<Rounding::Totals>(m, "Totals")
      .value("codes", Rounding::Totals::codes)
      .value("half", Rounding::Totals::half)
      .value("half-operands", Rounding::Totals::half_operands)
      .value("inputs", Rounding::Totals::inputs);
  nb::enum_<WeightRounding>(m, "WeightRounding")
      .value("none", WeightRounding::none)
      .value("f16", WeightRounding::f16)
      .value("f16-nibbles", WeightRounding::f16_nibbles);
  nb::enum_<CacheType>(m, "CacheType")
      .value("exact", CacheType::exact)
      .value("f32", CacheType::f32)
      .value("f16", CacheType::f16);
  record<Rounding, Rounding::Kind, int, int, bool, Rounding::FromExtreme, bool, bool,
         Rounding::Totals>(m, "Rounding");
}

void bind_operations(nb::module_& m) {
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
  nb::class_<ops::Row>(m, "Row").def(
      "__init__",
      [](ops::Row* self, const Machine& machine, const std::string& kernel,
         std::vector<Value> inputs, Value y, std::vector<int32_t> integers, Floats values) {
        new (self) ops::Row(machine, kernel, inputs, y, integers, floats(values, 1));
      });
  nb::class_<ops::MatMul>(m, "MatMul")
      .def("__init__", [](ops::MatMul* self, Value x, Value y, const Matrix& matrix, Floats bias,
                          int bits, WeightRounding rounding, int span, bool half_total) {
        if (!(bits ? matrix.format.multiply_integers : matrix.format.multiply_floats) || span < 1) {
          throw std::invalid_argument("no kernel takes these weights with these activations");
        }
        new (self)
            ops::MatMul{x, y, matrix, floats(bias, kPanelRows), bits, rounding, span, half_total};
      });
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // A model that lives until the interpreter ends is no leak.
  m.attr("STEP_TOKENS") = kStepTokens;
  m.attr("PANEL_ROWS") = kPanelRows;
  m.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  m.attr("MAX_INSTRUCTIONS") = kMaxInstructions;
#define QDIFF_NAME(name) #name,
  m.attr("PRIMITIVES") = std::vector<std::string>{QDIFF_PRIMITIVES(QDIFF_NAME)};
  m.attr("QUANTIZED_CHUNK_BYTES") = Quantized::kChunkBytes;
  m.attr("COMPILER") = QDIFF_COMPILER;
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });
  bind_roundings(m);
  bind_operations(m);

  nb::class_<Machine>(m, "Machine")
      .def(nb::init<const std::string&, int>())
      .def("block_bytes", [](const Machine& self,
                             const std::string& name) { return self.format(name).block_bytes; })
      .def("load_grid",
           [](const Machine& self, const std::string& name, Array<const int8_t, 2> codes) {
             const FormatKernels& format = self.format(name);
             if (!format.load_grid || codes.size() != size_t(format.grid_bytes)) {
               throw std::invalid_argument("this is not the format's grid");
             }
             format.load_grid(codes.data());
           })
      .def("choose", choose)
      .def("read_rate", read_rate, nb::call_guard<Unlocked>());
  nb::class_<Memory>(m, "Memory").def(nb::init<size_t>());
  nb::class_<Blocks>(m, "Blocks")
      .def(nb::init<const std::vector<size_t>&>())
      .def("reserve", &Blocks::reserve)
      .def("copy", &Blocks::copy);
  nb::class_<FloatScope>(m, "DefaultFloats")
      .def(nb::init<>())
      .def("__enter__", [](FloatScope& self) { self.floats.emplace(); })
      .def("__exit__", [](FloatScope& self, const nb::args&) { self.floats.reset(); });
  nb::class_<Matrix>(m, "Matrix")
      .def(
          nb::init<const Machine&, const std::string&, int, int, std::shared_ptr<Memory>, size_t>())
      .def("pack",
           [](const Matrix& self, Machine& machine, int first, Array<const uint8_t, 2> rows) {
             const int count = int(rows.shape(0));
             if (first % kPanelRows || first + count > self.rows ||
                 rows.shape(1) != self.file_row_bytes) {
               throw std::invalid_argument("these rows do not fit the matrix");
             }
             const Unlocked unlocked;
             self.pack(machine, first, count, rows.data());
           });
  nb::class_<Program>(m, "Program")
      .def(nb::init<std::shared_ptr<Machine>, bool, int, const std::vector<size_t>&,
                    std::vector<Stage>>())
      .def(
          "run",
          [](Program& self, const std::vector<Array<const float, 2>>& inputs,
             const std::vector<Array<float, 2>>& outputs, std::optional<const Blocks*> pages,
             std::optional<const Blocks*> states,
             const std::vector<std::tuple<std::vector<int>, int, int, int, int>>& parts) {
            std::vector<void*> external;
            for (const auto& input : inputs) external.push_back(const_cast<float*>(input.data()));
            for (const auto& output : outputs) external.push_back(output.data());
            std::vector<Segment> segments;
            for (const auto& [own, state, start, tokens, wanted] : parts)
              segments.push_back({own, state, start, tokens, wanted});
            const Unlocked unlocked;
            return self.run(external, pages.value_or(nullptr), states.value_or(nullptr),
                            std::move(segments));
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg());
}
