// The weight formats, one declaration each.
//
// A tile is kLanes rows of a matrix, with the fields of their blocks interleaved: each lane of a
// vector is one row. So a format is decoded as a single row would be, with shifts and masks on
// 32-bit words. A tile takes the bytes that it takes in the file, unless its format `recodes`.
//
// A block is `halves` 16-bit fields and `words` 32-bit ones. An integer format gives:
//   codes(block, q)    weights 4q to 4q + 3, as unsigned bytes of `bits` bits
//   scale(block, g)    and perhaps minimum(block, g), for each `group` of weights
// and a weight is scale * (code - zero) - minimum. grid_formats.h has the IQ1 to IQ3 formats.
#pragma once

#include "math.h"

namespace qdiff::QDIFF_ISA {

template <int Halves>
struct Block {
  const uint8_t* at;
  bool coarse = false;  // Whether the scale went through a division by 16 in half precision.

  INLINE Floats half(int i) const { return load_halves(at + 2 * kLanes * i); }
  INLINE Floats d() const { return coarse ? to_half(half(0) * 0.0625f) * 16.0f : half(0); }
  INLINE Words half_bits(int i) const {
    return __builtin_convertvector(load<Vector<uint16_t>>(at + 2 * kLanes * i), Words);
  }
  INLINE Words word(int i) const { return load<Words>(at + 2 * kLanes * (Halves + 2 * i)); }
};

// `count` bits from bit `from` of every byte, moved to bit `to`.
template <class W>
INLINE W fields(W word, int from, int count, int to = 0) {
  const uint32_t mask = 0x01010101u * (((1u << count) - 1) << to);
  return (from >= to ? word >> (from - to) : word << (to - from)) & mask;
}

// `count` bits from bit `from` of the word.
INLINE Words field(Words word, int from, int count) { return word >> from & ((1u << count) - 1); }

template <int Weights, int Halves, int WordCount>
struct Layout {
  using B = Block<Halves>;
  static constexpr int weights = Weights, halves = Halves, words = WordCount;
  static constexpr int bytes = 2 * Halves + 4 * WordCount;
  static constexpr int file_bytes = bytes, grid_bytes = 0;
  // Whether `recode(file, words)` makes the words of a block, and returns its other bits.
  static constexpr bool recodes = false;
  static constexpr bool halves_last = false;  // In the file. A tile has them first.
  static constexpr int bits = 0;              // 0 for floats.
  static constexpr int zero = 0, group = 32;
  static constexpr bool minimums = false;
  static constexpr int parts = 1;       // Groups that multiply the same activations.
  static constexpr int nibble_run = 0;  // Weights in a row that lie in low nibbles, then in high.

  // Word `i` of a packed block, from the file's. A format may move bits, to save work at each use.
  static INLINE uint32_t prepare(int i, const uint32_t* file) { return file[i]; }
  static INLINE Floats scale(B b, int) { return b.d(); }
  static INLINE Floats minimum(B, int) { return Floats{}; }
};

struct F32 : Layout<32, 0, 32> {
  static INLINE Floats value(B b, int i) { return Floats(b.word(i)); }
};

struct F16 : Layout<32, 32, 0> {
  static INLINE Floats value(B b, int i) { return b.half(i); }
};

struct BF16 : Layout<32, 32, 0> {
  static INLINE Floats value(B b, int i) { return Floats(b.half_bits(i) << 16); }
};

struct Q8_0 : Layout<32, 1, 8> {
  static constexpr int bits = 8, zero = 128;
  static INLINE uint32_t prepare(int i, const uint32_t* file) { return file[i] ^ 0x80808080; }
  static INLINE Words codes(B b, int q) { return b.word(q); }
};

// Float weights under `exact`: see graph/weights.py.
struct WIDE : Layout<32, 1, 16> {
  static constexpr int bits = 8, zero = 128, parts = 2;
  static INLINE uint32_t prepare(int i, const uint32_t* file) { return file[i] ^ 0x80808080; }
  static INLINE Words codes(B b, int q) { return b.word(q); }
  static INLINE Floats scale(B b, int g) {
    return Floats(b.half_bits(0) << 16) * (g ? 1.f : 256.f);
  }
};

template <int Halves>
struct FourBits : Layout<32, Halves, 4> {
  static constexpr int bits = 4, nibble_run = 16;
  static INLINE Words codes(Block<Halves> b, int q) { return fields(b.word(q % 4), q / 4 * 4, 4); }
};

struct Q4_0 : FourBits<1> {
  static constexpr int zero = 8;
};

struct Q4_1 : FourBits<2> {
  static constexpr bool minimums = true;
  static INLINE Floats minimum(B b, int) { return -b.half(1); }
};

template <int Halves>
struct FiveBits : Layout<32, Halves, 5> {
  static constexpr int bits = 5;
  // The file has weight i's fifth bit at bit i. This moves it to byte i % 4, beside its nibble.
  static INLINE uint32_t prepare(int i, const uint32_t* file) {
    const uint32_t word = file[i];
    if (i) return word;
    uint32_t spread = 0;
    for (int q = 0; q < 8; q++) spread |= ((word >> 4 * q & 15) * 0x00204081 & 0x01010101) << q;
    return spread;
  }
  static INLINE Words codes(Block<Halves> b, int q) {
    return fields(b.word(1 + q % 4), q / 4 * 4, 4) | fields(b.word(0), q, 1, 4);
  }
};

struct Q5_0 : FiveBits<1> {
  static constexpr int zero = 16;
};

struct Q5_1 : FiveBits<2> {
  static constexpr bool minimums = true;
  static INLINE Floats minimum(B b, int) { return -b.half(1); }
};

struct Q2_K : Layout<256, 2, 20> {
  static constexpr bool halves_last = true, minimums = true;
  static constexpr int bits = 2, group = 16;
  static INLINE Words codes(B b, int q) {
    return fields(b.word(4 + q / 32 * 8 + q % 8), q / 8 % 4 * 2, 2);
  }
  static INLINE Floats scale(B b, int g) {
    return b.d() * to_floats(field(b.word(g / 4), g % 4 * 8, 4));
  }
  static INLINE Floats minimum(B b, int g) {
    return b.half(1) * to_floats(field(b.word(g / 4), g % 4 * 8 + 4, 4));
  }
};

struct Q3_K : Layout<256, 1, 27> {
  static constexpr bool halves_last = true;
  static constexpr int bits = 3, zero = 4, group = 16;
  // The file splits each code over two words. Of the eight codes in a byte of three words, this
  // keeps six whole, and the last two in the top bits.
  static INLINE uint32_t prepare(int i, const uint32_t* file) {
    if (i >= 24) return file[i];
    const auto code = [&](int j) {
      return fields(file[8 + j / 4 * 8 + i % 8], j % 4 * 2, 2) | fields(file[i % 8], j, 1, 2);
    };
    const int k = i / 8;
    const uint32_t top = k < 2 ? fields(code(6 + k), 0, 2, 6) : fields(file[i % 8], 6, 2, 6);
    return code(2 * k) | code(2 * k + 1) << 3 | top;
  }
  static INLINE Words codes(B b, int q) {
    const int j = q / 8;
    if (j < 6) return fields(b.word(j / 2 * 8 + q % 8), j % 2 * 3, 3);
    return fields(b.word((j - 6) * 8 + q % 8), 6, 2) | fields(b.word(16 + q % 8), j, 1, 2);
  }
  static INLINE Floats scale(B b, int g) {
    const Words four =
        fields(b.word(24 + g / 4 % 2), g / 8 * 4, 4) | fields(b.word(26), g / 4 * 2, 2, 4);
    return b.d() * to_floats(field(four, g % 4 * 8, 8) - 32);
  }
};

// Q4_K and Q5_K keep eight scales and eight minimums of six bits in their first three words.
template <int WordCount>
struct SixBitScales : Layout<256, 2, WordCount> {
  static constexpr bool minimums = true;
  static INLINE Floats six_bits(Block<2> b, int which, int g) {
    if (g < 4) return to_floats(field(b.word(which), g * 8, 6));
    const Words four = fields(b.word(2), which * 4, 4) | fields(b.word(which), 6, 2, 4);
    return to_floats(field(four, g % 4 * 8, 8));
  }
  static INLINE Floats scale(Block<2> b, int g) { return b.d() * six_bits(b, 0, g); }
  static INLINE Floats minimum(Block<2> b, int g) { return b.half(1) * six_bits(b, 1, g); }
};

struct Q4_K : SixBitScales<35> {
  static constexpr int bits = 4, nibble_run = 32;
  static INLINE Words codes(B b, int q) {
    return fields(b.word(3 + q / 16 * 8 + q % 8), q / 8 % 2 * 4, 4);
  }
};

struct Q5_K : SixBitScales<43> {
  static constexpr int bits = 5;
  static INLINE Words codes(B b, int q) {
    return fields(b.word(11 + q / 16 * 8 + q % 8), q / 8 % 2 * 4, 4) |
           fields(b.word(3 + q % 8), q / 8, 1, 4);
  }
};

struct Q6_K : Layout<256, 1, 52> {
  static constexpr bool halves_last = true;
  static constexpr int bits = 6, zero = 32, group = 16;
  static INLINE Words codes(B b, int q) {
    return fields(b.word(q / 32 * 16 + q % 16), q / 16 % 2 * 4, 4) |
           fields(b.word(32 + q / 32 * 8 + q % 8), q / 8 % 4 * 2, 2, 4);
  }
  static INLINE Floats scale(B b, int g) {
    return b.d() * to_floats(Ints(b.word(48 + g / 4) << (24 - g % 4 * 8)) >> 24);
  }
};

// The levels of the IQ4 formats, plus 128.
constexpr uint8_t kLevels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                 129, 141, 153, 166, 181, 197, 217, 241};

struct IQ4_NL : Layout<32, 1, 4> {
  static constexpr int bits = 8, zero = 128;
  static INLINE Words codes(B b, int q) { return look_up(kLevels, Q4_0::codes(b, q)); }
};

struct IQ4_XS : Layout<256, 2, 33> {
  static constexpr int bits = 8, zero = 128;
  static INLINE Words codes(B b, int q) {
    return look_up(kLevels, fields(b.word(1 + q / 8 * 4 + q % 4), q / 4 % 2 * 4, 4));
  }
  static INLINE Floats scale(B b, int g) {
    return b.d() *
           to_floats((field(b.word(0), 4 * g, 4) | field(b.half_bits(1), 2 * g, 2) << 4) - 32);
  }
};

// The values of E2M1, doubled, plus 12.
constexpr uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// After the words comes one byte: the exponent field of a float32 scale.
struct MXFP4 : Layout<32, 0, 4> {
  static constexpr int bytes = 17, file_bytes = 17, bits = 5, zero = 12;
  static constexpr bool recodes = true;
  static uint32_t recode(const uint8_t* file, uint32_t* words) {
    __builtin_memcpy(words, file + 1, 16);
    return file[0] - 128 < kScaleFloorExponent ? 0 : file[0] - 1;
  }
  static INLINE Words codes(B b, int q) { return look_up(kFp4Levels, FourBits<0>::codes(b, q)); }
  static INLINE Floats scale(B b, int) { return Floats(load_bytes(b.at + 16 * kLanes) << 23); }
};

struct NVFP4 : Layout<64, 0, 9> {
  static constexpr int bits = 5, zero = 12, group = 16;
  // The scales are unsigned E4M3, whose NaN ggml reads as zero.
  static INLINE uint32_t prepare(int i, const uint32_t* file) {
    uint32_t word = file[i];
    for (int at = 0; i == 0 && at < 32; at += 8) {
      word &= ~(((word >> at & 0xFF) == 0x7F ? 0xFFu : 0x80u) << at);
    }
    return word;
  }
  static INLINE Words codes(B b, int q) {
    return look_up(kFp4Levels, fields(b.word(1 + q / 4 * 2 + q % 2), q / 2 % 2 * 4, 4));
  }
  static INLINE Floats scale(B b, int g) {
    const Floats normal = Floats((field(b.word(0), 8 * g, 8) << 20) + (119 << 23));
    const Floats subnormal = normal + normal - 0x1p-7f;  // The smaller only if the exponent is 0.
    return subnormal < normal ? subnormal : normal;
  }
};

struct TQ2_0 : Layout<256, 1, 16> {
  static constexpr bool halves_last = true;
  static constexpr int bits = 2, zero = 1;
  // The file spreads a group over eight words. This keeps it in two, which saves loads.
  static INLINE uint32_t prepare(int i, const uint32_t* file) {
    uint32_t word = 0;
    for (int k = 0; k < 4; k++)
      word |= fields(file[i / 8 * 8 + i % 2 * 4 + k], i / 2 % 4 * 2, 2, 2 * k);
    return word;
  }
  static INLINE Words codes(B b, int q) { return fields(b.word(q / 4), q % 4 * 2, 2); }
};

// Digits in base 3 are slow to take apart, so it is held as TQ2_0.
struct TQ1_0 : TQ2_0 {
  static constexpr int file_bytes = 54;
  static constexpr bool recodes = true;
  static uint32_t recode(const uint8_t* file, uint32_t* words) {
    int q = 0;
    // Each byte counts 256ths. A run of bytes gives all its first digits, then all its second...
    const auto take = [&](const uint8_t* run, int quads, int digits) {
      for (uint32_t power = 1; digits--; power *= 3) {
        for (int i = 0; i < quads; i++, q++) {
          const auto two = [&](uint32_t bytes) {
            return ((bytes & 0xFF00FF) * power & 0xFF00FF) * 3;
          };
          const uint32_t four = load<uint32_t>(run + 4 * i);
          const uint32_t codes = (two(four) >> 8 & 0x30003) | (two(four >> 8) & 0x3000300);
          words[q / 32 * 8 + q % 8] |= codes << q / 8 % 4 * 2;
        }
      }
    };
    take(file, 8, 5), take(file + 32, 4, 5), take(file + 48, 1, 4);
    return load<uint16_t>(file + 52);
  }
};

}  // namespace qdiff::QDIFF_ISA
