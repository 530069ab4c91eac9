// What the formats of grid_formats.h share.
//
// An octet is eight weights as the nibbles of a word: the first four are the low ones of its bytes.
// A plane is one bit of each of 32 weights: bit k of each nibble is for octet k. Where the top bits
// of a plane are a parity of the rest, they are a hole, which holds something else.
#pragma once

#include "formats.h"

namespace qdiff::QDIFF_ISA {

constexpr uint32_t kNibbles = 0x11111111;

template <class W>
INLINE W quad_of(W octet, int q) {
  return fields(octet, q % 2 * 4, 4);
}

// `count` bits from bit `from` of every field that `ones` marks, moved to bit `to`.
INLINE Words moved(Words word, uint32_t ones, int from, int count, int to) {
  const uint32_t mask = ones * (((1u << count) - 1) << to);
  return (from >= to ? word >> (from - to) : word << (to - from)) & mask;
}

// A plane with its hole of `bits` filled in.
INLINE Words completed(Words plane, int bits) {
  Words parity = plane;
  if (bits == 4) parity ^= parity << 4;
  parity ^= parity << 8;
  parity ^= parity << 16;
  return plane ^ (parity & ~0u << (32 - bits));
}

// A triple is three quads of ranks under 3, as four numbers under 27. The triples' low nibbles
// start a block's words, and their fifth bits start at word `fifths`.
inline void set_triple(uint32_t* words, int fifths, int i, uint32_t a, uint32_t b, uint32_t c) {
  const uint32_t numbers = a + 3 * b + 9 * c;
  words[i / 2] |= fields(numbers, 0, 4, i % 2 * 4);
  words[fifths + i / 8] |= fields(numbers, 4, 1, i % 8);
}

// Three digits in base 3, as fields of two bits.
constexpr uint8_t kTrits[32] = {0,  1,  2,  4,  5,  6,  8,  9,  10, 16, 17, 18, 20, 21,
                                22, 24, 25, 26, 32, 33, 34, 36, 37, 38, 40, 41, 42};

// Triple `i`, with each of its quads in a field of two bits.
template <class B>
INLINE Words triple(B block, int fifths, int i) {
  using Bytes = Vector<int8_t, 4 * kLanes>;
  const Words low = quad_of(block.word(i / 2), i);
  const Bytes fifth = Bytes(block.word(fifths + i / 8) << (7 - i % 8));
  return Words(fifth < 0 ? Bytes(look_up(kTrits + 16, low)) : Bytes(look_up(kTrits, low)));
}

// Eight signs, as the lowest bit of each nibble of an octet.
inline uint32_t spread_signs(uint32_t signs) {
  const auto quad = [](uint32_t four) { return (four & 15) * 0x00204081 & 0x01010101; };
  return quad(signs) | quad(signs >> 4) << 4;
}

// Eight signs from the low seven bits: an even number of them is set.
inline uint32_t with_parity(uint32_t sevens) {
  return (sevens & 127) | __builtin_parity(sevens & 127) << 7;
}

// A group's scale is `2 * step + 1` times a fraction of `d`.
INLINE Floats odd_scale(Floats d, float unit, Words steps, int at, int bits = 4) {
  return d * unit * to_floats(moved(steps, 1, at, bits, 1) | 1);
}

// A format F with a grid of `Entries` runs of `Run` codes, each held as `F::nibble(code)`.
template <class F, int FileBytes, int WordCount, int Entries, int Run, int Halves = 1>
struct Grid : Layout<256, Halves, WordCount> {
  static constexpr int file_bytes = FileBytes, grid_bytes = Entries * Run;
  static constexpr bool recodes = true;
  static inline uint32_t grid[Entries];

  // Other threads may be reading it, so it is written once.
  static void load_grid(const int8_t* codes) {
    [[maybe_unused]] static const bool loaded = [&] {
      for (int i = 0; i < grid_bytes; i++) {
        grid[i / Run] |= F::nibble(codes[i]) << (i % 4 * 8 + i % Run / 4 * 4);
      }
      return true;
    }();
  }
};

}  // namespace qdiff::QDIFF_ISA
