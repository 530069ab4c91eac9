// AMX's instructions. GCC 12's intrinsics do not tell the compiler which memory they read.
#pragma once

#include "../lanes.h"

namespace qdiff::QDIFF_ISA {

struct alignas(64) TileShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

INLINE void configure_tiles(const TileShapes& shapes) {
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}
INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
INLINE void load_tile(const void* from, size_t stride) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
INLINE void store_tile(Words (&to)[16]) {
  asm volatile("tilestored %%tmm%c3, (%1,%2)" : "=m"(to) : "r"(to), "r"(sizeof(Words)), "i"(Tile));
}

// sums = a @ b, in signed bytes. A row of `b` has four of them for each column.
template <int Sums, int A, int B>
INLINE void multiply_tiles() {
  asm volatile("tilezero %%tmm%c0\ntdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0"
               :
               : "i"(Sums), "i"(A), "i"(B));
}

}  // namespace qdiff::QDIFF_ISA
