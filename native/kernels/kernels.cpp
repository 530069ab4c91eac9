// Every kernel, for the instruction set that the build names in QDIFF_ISA and QDIFF_ISA_HEADER.
#include QDIFF_ISA_HEADER

#include "attention.h"
#include "matmul_floats.h"
#include "matmul_integers.h"
#include "recurrence.h"
#include "rounding.h"
#include "rows.h"
#include "sampling.h"
#ifdef __AVX512VNNI__
#include "zen.h"
#endif
#ifdef QDIFF_AMX
#include "amx.h"
#endif

namespace qdiff::QDIFF_ISA {
namespace {

// Tables that differ only in how they multiply share a copy of the kernels.
enum class Products { plain, zen, amx };

// `Held` is the format that F is packed as.
template <Products P, class F, class Held = F>
constexpr FormatKernels kernels_for(const char* name) {
  FormatKernels kernels{name,    F::weights, F::bytes, F::file_bytes, F::grid_bytes, {},
                        pack<F>, {},         {}};
  if constexpr (F::grid_bytes != 0) kernels.load_grid = F::load_grid;
  if constexpr (F::bits != 0) kernels.multiply_integers = multiply_integers<Held>;
#ifdef __AVX512VNNI__
  if constexpr (F::bits != 0 && P == Products::zen)
    kernels.multiply_integers = multiply_on_zen<Held>;
#endif
#ifdef QDIFF_AMX
  if constexpr (F::bits != 0 && P == Products::amx)
    kernels.multiply_integers = multiply_with_amx<Held>;
#endif
  if constexpr (F::parts == 1) kernels.multiply_floats = multiply_floats<Held>;
  return kernels;
}

#define FORMAT(name) kernels_for<P, name>(#name)
template <Products P>
constexpr FormatKernels kFormats[] = {
    FORMAT(F32),     FORMAT(F16),    FORMAT(BF16),
    FORMAT(WIDE),    FORMAT(Q8_0),   FORMAT(Q4_0),
    FORMAT(Q4_1),    FORMAT(Q5_0),   FORMAT(Q5_1),
    FORMAT(Q2_K),    FORMAT(Q3_K),   FORMAT(Q4_K),
    FORMAT(Q5_K),    FORMAT(Q6_K),   FORMAT(IQ4_NL),
    FORMAT(IQ4_XS),  FORMAT(IQ1_S),  FORMAT(IQ1_M),
    FORMAT(IQ2_XXS), FORMAT(IQ2_XS), FORMAT(IQ2_S),
    FORMAT(IQ3_XXS), FORMAT(IQ3_S),  FORMAT(MXFP4),
    FORMAT(NVFP4),   FORMAT(TQ2_0),  kernels_for<P, TQ1_0, TQ2_0>("TQ1_0"),
};

template <auto fetch>
uint32_t read(const uint8_t* memory, size_t bytes) {
  Words seen{};
  for (size_t i = 0; i + 256 <= bytes; i += 256) {
    fetch(memory + i, 256);
    UNROLL for (size_t j = 0; j < 256; j += sizeof seen) seen |= load<Words>(memory + i + j);
  }
  return sum_of(seen);
}

template <Products P>
constexpr Kernels kTable = {
    P == Products::amx   ? "amx"
    : P == Products::zen ? "avx512zen"
                         : QDIFF_ISA_NAME,
    kFormats<P>,
    sizeof kFormats<P> / sizeof(FormatKernels),
    {
        Attention<ExactCache>::kernels(),
        Attention<FloatCache<float>>::kernels(),
        Attention<FloatCache<uint16_t>>::kernels(),
    },
    kRowKernels,
    sizeof kRowKernels / sizeof kRowKernels[0],
    quantize,
    round,
    convolve,
    scan,
    choose,
    read<prefetch_stream>,
};

#ifdef __AVX512VNNI__
constexpr Kernels zen_table() {
  Kernels table = kTable<Products::zen>;
  table.quantize = quantize_on_zen;
  table.read = read<prefetch_on_zen>;
  return table;
}
#endif

}  // namespace

extern const Kernels kKernels = kTable<Products::plain>;
#ifdef __AVX512VNNI__
extern const Kernels kZenKernels = zen_table();
#endif
#ifdef QDIFF_AMX
extern const Kernels kAmxKernels = kTable<Products::amx>;
#endif

}  // namespace qdiff::QDIFF_ISA
