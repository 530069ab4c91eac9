// Every kernel, for the instruction set that the build names in QDIFF_ISA and QDIFF_ISA_HEADER.
#include QDIFF_ISA_HEADER

#include "attention.h"
#include "matmul_floats.h"
#include "matmul_integers.h"
#include "recurrence.h"
#include "rounding.h"
#include "rows.h"
#include "sampling.h"
#ifdef QDIFF_AMX
#include "amx.h"
#endif

namespace qdiff::QDIFF_ISA {
namespace {

// `Held` is the format that F is packed as.
template <bool Amx, class F, class Held = F>
constexpr FormatKernels kernels_for(const char* name) {
  FormatKernels kernels{name,    F::weights, F::bytes, F::file_bytes, F::grid_bytes, {},
                        pack<F>, {},         {}};
  if constexpr (F::grid_bytes != 0) kernels.load_grid = F::load_grid;
  if constexpr (F::bits != 0) kernels.multiply_integers = multiply_integers<Held>;
#ifdef QDIFF_AMX
  if constexpr (F::bits != 0 && Amx) kernels.multiply_integers = multiply_with_amx<Held>;
#endif
  if constexpr (F::parts == 1) kernels.multiply_floats = multiply_floats<Held>;
  return kernels;
}

#define FORMAT(name) kernels_for<Amx, name>(#name)
template <bool Amx>
constexpr FormatKernels kFormats[] = {
    FORMAT(F32),     FORMAT(F16),    FORMAT(BF16),
    FORMAT(WIDE),    FORMAT(Q8_0),   FORMAT(Q4_0),
    FORMAT(Q4_1),    FORMAT(Q5_0),   FORMAT(Q5_1),
    FORMAT(Q2_K),    FORMAT(Q3_K),   FORMAT(Q4_K),
    FORMAT(Q5_K),    FORMAT(Q6_K),   FORMAT(IQ4_NL),
    FORMAT(IQ4_XS),  FORMAT(IQ1_S),  FORMAT(IQ1_M),
    FORMAT(IQ2_XXS), FORMAT(IQ2_XS), FORMAT(IQ2_S),
    FORMAT(IQ3_XXS), FORMAT(IQ3_S),  FORMAT(MXFP4),
    FORMAT(NVFP4),   FORMAT(TQ2_0),  kernels_for<Amx, TQ1_0, TQ2_0>("TQ1_0"),
};

uint32_t read(const uint8_t* memory, size_t bytes) {
  Words seen{};
  for (size_t i = 0; i + 256 <= bytes; i += 256) {
    prefetch(memory + i + kAhead, 256);
    UNROLL for (size_t j = 0; j < 256; j += sizeof seen) seen |= load<Words>(memory + i + j);
  }
  return sum_of(seen);
}

template <bool Amx>
constexpr Kernels kTable = {
    Amx ? "amx" : QDIFF_ISA_NAME,
    kFormats<Amx>,
    sizeof kFormats<Amx> / sizeof(FormatKernels),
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
    read,
};

}  // namespace

extern const Kernels kKernels = kTable<false>;
#ifdef QDIFF_AMX
extern const Kernels kAmxKernels = kTable<true>;
#endif

}  // namespace qdiff::QDIFF_ISA
