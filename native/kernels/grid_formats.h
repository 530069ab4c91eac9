// The formats whose blocks hold indices into a grid: a table of runs of four or eight codes, which
// files/grids.py supplies. A look-up takes a load for each lane, which costs more than the rest of
// the product. So each format is recoded to need none, if that fits 1.25 times its bytes in the
// file.
//
// In place of `codes`, they give `quads(block, g)`: the codes of a group, as a function of a quad.
#pragma once

#include "octets.h"

namespace qdiff::QDIFF_ISA {

// By a rank among the IQ2 magnitudes and then a sign in bit 3, the code plus 43.
constexpr uint8_t kIq2Levels[16] = {51, 68, 86, 0, 0, 0, 0, 0, 35, 18, 0};

// The only one that has no room. Words: 8 of indices, 8 planes of signs, and the steps.
struct IQ2_XXS : Grid<IQ2_XXS, 66, 17, 256, 8> {
  static constexpr int bits = 7, zero = 43;
  static uint32_t nibble(int code) { return code / 17; }  // Of 8, 25 and 43.

  static uint32_t recode(const uint8_t* file, uint32_t* words) {
    for (int g = 0; g < 8; g++) {
      const uint32_t rest = load<uint32_t>(file + 6 + 8 * g);
      words[g] = load<uint32_t>(file + 2 + 8 * g);
      for (int k = 0; k < 4; k++) words[8 + g] |= spread_signs(with_parity(rest >> 7 * k)) << k;
      words[16] |= rest >> 28 << 4 * g;
    }
    return load<uint16_t>(file);
  }
  static INLINE auto quads(B b, int g) {
    Words octets[4];
    UNROLL for (int k = 0; k < 4; k++) {
      octets[k] =
          gather(grid, field(b.word(g), 8 * k, 8)) | moved(b.word(8 + g), kNibbles, k, 1, 3);
    }
    return [=](int q) INLINE_LAMBDA { return look_up(kIq2Levels, quad_of(octets[q / 2], q)); };
  }
  static INLINE Floats scale(B b, int g) { return odd_scale(b.d(), 0.125f, b.word(16), 4 * g); }
};

// The ranks of the first 60 quads are 20 triples. Words: 10 of their low nibbles, 2.5 of their
// fifth bits, 1 of the last four quads, and 8 planes of signs. The 16 steps fill what is left: the
// holes of the planes, the high nibbles of word 12, and a second 16-bit field.
struct IQ2_XS : Grid<IQ2_XS, 74, 22, 512, 8, 2> {
  static constexpr int bits = 7, zero = 43, group = 16;
  static uint32_t nibble(int code) { return code / 17; }

  static uint32_t recode(const uint8_t* file, uint32_t* words) {
    const auto both = [&](int octet) { return load<uint16_t>(file + 2 + 2 * octet); };
    const auto ranks = [&](int q) { return quad_of(grid[both(q / 2) & 511], q); };
    const auto step = [&](int g) { return uint32_t(file[66 + g / 2]) >> g % 2 * 4 & 15; };
    uint32_t halves = load<uint16_t>(file);
    for (int i = 0; i < 20; i++) {
      set_triple(words, 10, i, ranks(3 * i), ranks(3 * i + 1), ranks(3 * i + 2));
    }
    for (int i = 0; i < 32; i++) words[14 + i / 4] |= spread_signs(both(i) >> 9) << i % 4;
    for (int g = 0; g < 8; g++) words[14 + g] |= step(g) << 28;
    for (int i = 0; i < 4; i++) {
      words[12] |= step(8 + i) << (8 * i + 4);
      words[13] |= ranks(60 + i) << 2 * i;
      halves |= step(12 + i) << (16 + 4 * i);
    }
    return halves;
  }
  static INLINE auto quads(B b, int g) {
    const Words signs = completed(b.word(14 + g / 2), 4);
    const Words first = g < 15 ? triple(b, 10, 4 * g / 3) : b.word(13);
    const Words second = g < 15 ? triple(b, 10, 4 * g / 3 + 1) : first >> 6;
    return [=](int q) INLINE_LAMBDA {
      const int place = g % 3 + q;
      const Words ranks = fields(place < 3 ? first : second, place % 3 * 2, 2);
      return look_up(kIq2Levels, ranks | fields(signs, q % 2 * 4 + g % 2 * 2 + q / 2, 1, 3));
    };
  }
  static INLINE Floats scale(B b, int g) {
    if (g < 8) return odd_scale(b.d(), 0.125f, b.word(14 + g), 28);
    if (g < 12) return odd_scale(b.d(), 0.125f, b.word(12), g % 4 * 8 + 4);
    return odd_scale(b.d(), 0.125f, b.half_bits(1), g % 4 * 4);
  }
};

// By whether a rank is 2, a sign, and whether the rank is 1: the code plus 43.
constexpr uint8_t kIq2SLevels[16] = {51, 86, 35, 0, 68, 0, 18};

// The ranks of each grid entry have an even sum, so one bit of each octet is a parity.
// Words: 16 of two bits for each weight, 8 planes of odd ranks whose holes hold the even groups'
// steps, and the odd groups' steps.
struct IQ2_S : Grid<IQ2_S, 82, 25, 1024, 8> {
  static constexpr int bits = 7, zero = 43, group = 16;
  static uint32_t nibble(int code) { return code / 17; }

  static uint32_t recode(const uint8_t* file, uint32_t* words) {
    for (int i = 0; i < 32; i++) {
      const uint32_t ranks = grid[file[2 + i] | (file[66 + i / 4] >> i % 4 * 2 & 3) << 8];
      words[i / 2] |= ((ranks >> 1 & kNibbles) | spread_signs(file[34 + i]) << 1) << i % 2 * 2;
      words[16 + i / 4] |= (ranks & kNibbles >> 4) << i % 4;
    }
    for (int i = 0; i < 8; i++) {
      words[16 + i] |= uint32_t(file[74 + i]) << 28;
      words[24] |= uint32_t(file[74 + i]) >> 4 << 4 * i;
    }
    return load<uint16_t>(file);
  }
  static INLINE auto quads(B b, int g) {
    const Words pairs = b.word(g), odd = completed(b.word(16 + g / 2), 4);
    return [=](int q) INLINE_LAMBDA {
      const Words octet =
          moved(pairs, kNibbles, q / 2 * 2, 2, 0) | moved(odd, kNibbles, g % 2 * 2 + q / 2, 1, 2);
      return look_up(kIq2SLevels, quad_of(octet, q));
    };
  }
  static INLINE Floats scale(B b, int g) {
    return odd_scale(b.d(), 0.125f, b.word(g % 2 ? 24 : 16 + g / 2), g % 2 ? g / 2 * 4 : 28);
  }
};

// A code is -8, 0 or 8, plus or minus 1. Of each 16 weights, the first three quads are a triple.
// Words: 8 of the triples' low nibbles, 2 of their fifth bits, 4 of the fourth quads, and then what
// the format adds.
template <class F, int FileBytes, int MoreWords, int Group>
struct Ternary : Grid<F, FileBytes, 14 + MoreWords, 2048, 8> {
  static constexpr int bits = 5, zero = 9, group = Group;
  static uint32_t nibble(int code) { return code + 1; }

  static void set(uint32_t* words, int sixteen, uint32_t first_index, uint32_t second_index) {
    const uint32_t first = F::grid[first_index], second = F::grid[second_index];
    set_triple(words, 8, sixteen, quad_of(first, 0), quad_of(first, 1), quad_of(second, 0));
    words[10 + sixteen / 4] |= quad_of(second, 1) << sixteen % 4 * 2;
  }
  static INLINE auto quads(Block<1> b, int g) {
    return [=](int q) INLINE_LAMBDA {
      const int sixteen = g * (Group / 16) + q / 4;
      const Words eights = q % 4 < 3 ? fields(triple(b, 8, sixteen), q % 4 * 2, 2, 3)
                                     : fields(b.word(10 + sixteen / 4), sixteen % 4 * 2, 2, 3);
      const Words plus = Words(Ints(b.word(14) << (31 - F::plus_bit(g, q))) >> 31);
      return eights | (plus & 0x02020202);
    };
  }
};

// One more word, with a nibble for each group: its step, and whether its codes are plus 1.
struct IQ1_S : Ternary<IQ1_S, 50, 1, 32> {
  static uint32_t recode(const uint8_t* file, uint32_t* words) {
    for (int g = 0; g < 8; g++) {
      const uint32_t rest = load<uint16_t>(file + 34 + 2 * g);
      const auto index = [&](int k) { return file[2 + 4 * g + k] | (rest >> 3 * k & 7) << 8; };
      for (int i = 0; i < 2; i++) set(words, 2 * g + i, index(2 * i), index(2 * i + 1));
      words[14] |= (rest >> 12 ^ 8) << 4 * g;
    }
    return load<uint16_t>(file);
  }
  static INLINE int plus_bit(int g, int) { return 4 * g + 3; }
  static INLINE Floats scale(B b, int g) { return odd_scale(b.d(), 0.125f, b.word(14), 4 * g, 3); }
};

// One more word of whether each octet's codes are plus 1, and two of steps.
struct IQ1_M : Ternary<IQ1_M, 56, 3, 16> {
  static uint32_t recode(const uint8_t* file, uint32_t* words) {
    uint32_t d = 0;  // It lies in the top nibbles of the four 16-bit words that hold the steps.
    for (int g = 0; g < 16; g++) {
      const uint32_t rest = file[32 + g], steps = load<uint16_t>(file + 48 + g / 4 * 2);
      set(words, g, file[2 * g] | (rest & 7) << 8, file[2 * g + 1] | (rest >> 4 & 7) << 8);
      words[14] |= ((~rest >> 3 & 1) | (~rest >> 6 & 2)) << 2 * g;
      words[15 + g / 8] |= (steps >> g % 4 * 3 & 7) << g % 8 * 4;
      d |= steps >> 12 << g / 4 * 4;
    }
    return d;
  }
  static INLINE int plus_bit(int g, int q) { return 2 * g + q / 2; }
  static INLINE Floats scale(B b, int g) {
    return odd_scale(b.d(), 0.125f, b.word(15 + g / 8), g % 8 * 4);
  }
};

// Its codes are the odd numbers from -15 to 15. Words: 32 plain octets, and the steps.
struct IQ3_S : Grid<IQ3_S, 110, 33, 512, 4> {
  static constexpr int bits = 5, zero = 15;
  static uint32_t nibble(int code) { return (code + 15) / 2; }

  static uint32_t recode(const uint8_t* file, uint32_t* words) {
    const auto quad = [&](int q) {
      return grid[file[2 + q] | (file[66 + q / 8] >> q % 8 & 1) << 8];
    };
    for (int i = 0; i < 32; i++) {
      words[i] = (quad(2 * i) | quad(2 * i + 1) << 4) ^ spread_signs(file[74 + i]) * 15;
    }
    words[32] = load<uint32_t>(file + 106);
    return load<uint16_t>(file);
  }
  static INLINE auto quads(B b, int g) {
    return [=](int q) INLINE_LAMBDA { return fields(b.word(4 * g + q / 2), q % 2 * 4, 4, 1); };
  }
  static INLINE Floats scale(B b, int g) { return odd_scale(b.d(), 1, b.word(32), 4 * g); }
};

// By the top two bits of a rank, its lowest bit and a sign: half of the code, plus 31.
constexpr uint8_t kIq3Levels[16] = {33, 41, 49, 57, 37, 45, 53, 62, 29, 21, 13, 5, 25, 17, 9, 0};

// The four ranks of each grid entry have an even sum, as have an octet's signs, so three bits of
// each octet are parities. Words: 16 of the ranks' top bits, 8 planes of signs whose holes hold the
// steps, and 6 planes of the ranks' lowest bits, where the holes of each three hold a fourth.
struct IQ3_XXS : Grid<IQ3_XXS, 98, 30, 256, 4> {
  static constexpr int bits = 6, zero = 31;
  static uint32_t nibble(int code) { return code / 8; }  // Of 4, 12, ... 52 and 62.

  static uint32_t recode(const uint8_t* file, uint32_t* words) {
    for (int g = 0; g < 8; g++) {
      const uint32_t rest = load<uint32_t>(file + 66 + 4 * g);
      uint32_t signs = rest & 0xF0000000, lowest = 0;
      for (int k = 0; k < 4; k++) {
        const uint8_t* two = file + 2 + 8 * g + 2 * k;
        const uint32_t ranks = grid[two[0]] | grid[two[1]] << 4;
        words[2 * g + k / 2] |= (ranks >> 1 & 3 * kNibbles) << k % 2 * 2;
        lowest |= (ranks & kNibbles >> 8) << k;
        signs |= spread_signs(rest >> 7 * k & 127) << k;
      }
      words[16 + g] = signs;
      uint32_t* three = words + 24 + g / 4 * 3;
      if (g % 4 < 3) three[g % 4] = lowest;
      for (int i = 0; g % 4 == 3 && i < 3; i++) three[i] |= lowest >> 8 * i << 24;
    }
    return load<uint16_t>(file);
  }
  static INLINE auto quads(B b, int g) {
    const int three = 24 + g / 4 * 3;
    const auto hole = [&](int i)
                          INLINE_LAMBDA { return moved(b.word(three + i), 1, 24, 8, 8 * i); };
    const Words lowest =
        completed(g % 4 < 3 ? b.word(three + g % 4) : hole(0) | hole(1) | hole(2), 8);
    const Words signs = completed(b.word(16 + g), 4);
    return [=](int q) INLINE_LAMBDA {
      const Words octet = moved(b.word(2 * g + q / 4), kNibbles, q / 2 % 2 * 2, 2, 0) |
                          moved(lowest, kNibbles, q / 2, 1, 2) |
                          moved(signs, kNibbles, q / 2, 1, 3);
      return look_up(kIq3Levels, quad_of(octet, q));
    };
  }
  static INLINE Floats scale(B b, int g) { return odd_scale(b.d(), 0.5f, b.word(16 + g), 28); }
};

}  // namespace qdiff::QDIFF_ISA
