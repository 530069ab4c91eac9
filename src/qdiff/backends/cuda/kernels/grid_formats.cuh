// The formats whose blocks hold indices into a grid: see files/grids.py. compiler.py writes them
// out. A grid is at most 8 kB, and stays in L1, since the weights stream past that cache.
#pragma once

#include "blocks.cuh"

// Eight signs from the low seven bits: an even number of them is set.
DEVICE u32 with_parity(u32 sevens) { return sevens & 127 | __popc(sevens & 127) << 7; }

// The scales are odd multiples of a fraction of the half `d`.
DEVICE float odd_scale(u32 d, float unit, u32 step) {
  return half_to_float(d) * unit * float(2 * step + 1);
}

// A block from four entries of eight codes, each in a word of nibbles that pick from `levels(k)`.
template <class Entry, class Levels>
DEVICE Block octets(Entry entry, Levels levels, float first_scale, float second_scale) {
  Block result = block([](u32) { return 0u; }, first_scale);
  result.scale[1] = second_scale;
  UNROLL (k, 4) {
    const u32 picks = entry(k);
    const uint2 from = levels(k);
    UNROLL (i, 2) result.codes[2 * k + i] = __byte_perm(from.x, from.y, picks >> 16 * i);
  }
  return result;
}

// An entry of an IQ2 grid, with each of eight signs moved to bit 2 of its nibble.
DEVICE u32 iq2_entry(const u32* grid, u32 index, u32 signs) {
  const u32 even = (signs & 0x55) * (0x41041 << 2), odd = (signs & 0xaa) * (0x41041 << 5);
  return __ldg(grid + index) | even & 0x04040404 | odd & 0x40404040;
}

template <class Entry>
DEVICE Block iq2(Entry entry, u32 d, u32 first_step, u32 second_step) {
  const auto levels = [](u32) { return uint2{0x2b1908, 0xd5e7f8}; };  // 8, 25, 43, and negated.
  return octets(entry, levels, odd_scale(d, 0.125f, first_step), odd_scale(d, 0.125f, second_step));
}

struct IQ2_XXS : Format<66> {
  FETCH { return {{}, {c.quad(b / 2)}, {}, {c.tail(4, 0)}}; }
  UNPACK {
    const u32 indices = word(p.low[0], b % 2 * 2), rest = word(p.low[0], b % 2 * 2 + 1);
    const auto entry = [&](u32 k) {
      return iq2_entry(IQ2_XXS_GRID, indices >> 8 * k & 0xff, with_parity(rest >> 7 * k));
    };
    return iq2(entry, p.extra[0], rest >> 28, rest >> 28);
  }
};

struct IQ2_XS : Format<74, 2> {
  FETCH { return {{}, {c.quad(b / 2)}, {}, {c.tail(4, 2), c.tail(4, b / 4)}}; }
  UNPACK {
    const auto entry = [&](u32 k) {
      const u32 both = pair(p.low[0], b % 2 * 4 + k);
      return iq2_entry(IQ2_XS_GRID, both & 511, with_parity(both >> 9));
    };
    const u32 steps = p.extra[1] >> b % 4 * 8;
    return iq2(entry, p.extra[0], steps & 15, steps >> 4 & 15);
  }
};

struct IQ2_S : Format<82, 2> {
  FETCH { return {c.quad(4), {c.quad(b / 4)}, {c.quad(2 + b / 4)}, {c.tail(5, 0)}}; }
  UNPACK {
    const auto entry = [&](u32 k) {
      const u32 index = byte(p.low[0], b % 4 * 4 + k) | (byte(p.head, b) >> 2 * k & 3) << 8;
      return iq2_entry(IQ2_S_GRID, index, word(p.high[0], b % 4) >> 8 * k);
    };
    const u32 steps = byte(p.head, 8 + b);
    return iq2(entry, p.extra[0], steps & 15, steps >> 4);
  }
};

// -1, 0 and 1 in eighths, plus one or minus one.
DEVICE uint2 iq1_levels(bool negative) { return {negative ? 0x07fff7u : 0x0901f9u, 0}; }

struct IQ1_S : Format<50> {
  FETCH { return {c.quad(2), {c.quad(b / 4)}, {}, {c.tail(3, 0)}}; }
  UNPACK {
    const u32 rest = pair(p.head, b);
    const auto entry = [&](u32 k) {
      return __ldg(IQ1_S_GRID + (byte(p.low[0], b % 4 * 4 + k) | (rest >> 3 * k & 7) << 8));
    };
    const float scale = odd_scale(p.extra[0], 0.125f, rest >> 12 & 7);
    return octets(
        entry, [&](u32) { return iq1_levels(rest & 0x8000); }, scale, scale);
  }
};

struct IQ1_M : Format<56, 2> {
  FETCH { return {c.quad(2), {c.quad(b / 4)}, {}, {c.tail(3, 0), c.tail(3, 1)}}; }
  UNPACK {
    const u32 rest = pair(p.head, b);
    const auto entry = [&](u32 k) {
      return __ldg(IQ1_M_GRID + (byte(p.low[0], b % 4 * 4 + k) | (rest >> 4 * k & 7) << 8));
    };
    const auto levels = [&](u32 k) { return iq1_levels(rest >> 4 * k & 8); };
    // `d` lies in the top nibbles of the four 16-bit words that hold the scales.
    const auto tops = [](u32 two) { return two >> 12 & 0x0f | two >> 24 & 0xf0; };
    const u32 d = tops(p.extra[0]) | tops(p.extra[1]) << 8;
    const u32 steps = (b < 4 ? p.extra[0] : p.extra[1]) >> (b / 2 % 2 * 16 + b % 2 * 6);
    return octets(entry, levels, odd_scale(d, 0.125f, steps & 7),
                  odd_scale(d, 0.125f, steps >> 3 & 7));
  }
};

// An entry of an IQ3 grid, negated by four signs. No carry crosses, as no code is zero.
DEVICE u32 iq3_codes(const u32* grid, u32 index, u32 signs) {
  const u32 ones = (signs & 15) * 0x00204081 & 0x01010101;
  return (__ldg(grid + index) ^ ones * 0xff) + ones;
}

struct IQ3_XXS : Format<98> {
  FETCH { return {c.quad(4 + b / 4), {c.quad(b / 2)}, {}, {c.tail(6, 0)}}; }
  UNPACK {
    const u32 rest = word(p.head, b % 4);
    const auto code = [&](u32 i) {
      const u32 signs = with_parity(rest >> i / 2 * 7) >> i % 2 * 4;
      return iq3_codes(IQ3_XXS_GRID, byte(p.low[0], b % 2 * 8 + i), signs);
    };
    return block(code, odd_scale(p.extra[0], 0.25f, rest >> 28));
  }
};

// Its words: 16 of indices, 2 of their ninth bits, 8 of signs, the scales, and `d`.
struct IQ3_S : Format<110> {
  FETCH { return {c.quad(6), {c.quad(b / 2)}, {c.quad(4), c.quad((18 + b) / 4)}}; }
  UNPACK {
    const u32 ninths = byte(p.high[0], b), signs = word(p.high[1], (18 + b) % 4);
    const auto code = [&](u32 i) {
      const u32 index = byte(p.low[0], b % 2 * 8 + i) | (ninths >> i & 1) << 8;
      return iq3_codes(IQ3_S_GRID, index, signs >> 4 * i);
    };
    return block(code, odd_scale(p.head.w, 1, p.head.z >> 4 * b & 15));
  }
};
