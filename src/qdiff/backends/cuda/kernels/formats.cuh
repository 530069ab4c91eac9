// The formats of weights, one declaration each. blocks.cuh says what the names mean.
#pragma once

#include "grid_formats.cuh"

struct Q8_0 : Format<272> {
  FETCH { return {c.quad(16), {c.quad(2 * b), c.quad(2 * b + 1)}}; }
  UNPACK {
    return block([&](u32 i) { return word(p.low, i); }, half_to_float(pair(p.head, b)));
  }
};

// Float weights under `exact`: a block of high bytes, then a block of low bytes.
struct WIDE : Format<528, 1, false, 2> {
  FETCH { return {c.quad(32), {c.quad(2 * b), c.quad(2 * b + 1)}}; }
  UNPACK {
    const float scale = __uint_as_float(pair(p.head, b / 2) << 16);
    return block([&](u32 i) { return word(p.low, i); }, b % 2 ? scale : scale * 256);
  }
};

struct Q4_0 : Format<144> {
  FETCH { return {c.quad(8), {c.quad(b)}}; }
  UNPACK {
    const auto code = [&](u32 i) { return minus(nibbles(p.low[0], i), 8); };
    return block(code, half_to_float(pair(p.head, b)));
  }
};

// Four nibbles, in the low 16 bits, to their entries of a table of 16 bytes. One permutation looks
// up eight, so a third picks between two of them.
DEVICE u32 look_up(uint4 table, u32 indices) {
  const u32 low = indices & 0x7777;
  return __byte_perm(__byte_perm(table.x, table.y, low), __byte_perm(table.z, table.w, low),
                     0x3210 | (indices & 0x8888) >> 1);
}

DEVICE u32 iq4_levels(u32 nibbles) {
  return look_up({0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535},
                 __byte_perm(nibbles | nibbles >> 4, 0, 0x4420));
}

struct IQ4_NL : Q4_0 {
  UNPACK {
    const auto code = [&](u32 i) { return iq4_levels(nibbles(p.low[0], i)); };
    return block(code, half_to_float(pair(p.head, b)));
  }
};

struct Q4_1 : Format<160, 1, true> {
  FETCH { return {c.quad(8 + b / 4), {c.quad(b)}}; }
  UNPACK {
    const u32 head = word(p.head, b % 4);
    const auto code = [&](u32 i) { return nibbles(p.low[0], i); };
    return block(code, half_to_float(head), -half_to_float(head >> 16));
  }
};

DEVICE u32 five_bits(const Packed& p, u32 b, u32 i) {
  return nibbles(p.low[0], i) | fifth_bits(word(p.high[0], b % 4), i);
}

struct Q5_0 : Format<176> {
  FETCH { return {c.quad(10), {c.quad(b)}, {c.quad(8 + b / 4)}}; }
  UNPACK {
    const auto code = [&](u32 i) { return minus(five_bits(p, b, i), 16); };
    return block(code, half_to_float(pair(p.head, b)));
  }
};

struct Q5_1 : Format<192, 1, true> {
  FETCH { return {c.quad(10 + b / 4), {c.quad(b)}, {c.quad(8 + b / 4)}}; }
  UNPACK {
    const u32 head = word(p.head, b % 4);
    const auto code = [&](u32 i) { return five_bits(p, b, i); };
    return block(code, half_to_float(head), -half_to_float(head >> 16));
  }
};

struct Q2_K : Format<84, 2, true> {
  FETCH { return {c.quad(0), {c.quad(1 + b / 4 * 2), c.quad(2 + b / 4 * 2)}, {}, {c.tail(5, 0)}}; }
  UNPACK {
    Block result = block([&](u32 i) { return fields<2>(word(p.low, i), b % 4 * 2); }, 0);
    UNROLL (group, 2) {
      const u32 both = byte(p.head, 2 * b + group);
      result.scale[group] = half_to_float(p.extra[0]) * float(both & 15);
      result.minimum[group] = half_to_float(p.extra[0] >> 16) * float(both >> 4);
    }
    return result;
  }
};

struct Q3_K : Format<110, 2> {
  FETCH {
    return {c.quad(6), {c.quad(2 + b / 4 * 2), c.quad(3 + b / 4 * 2)}, {c.quad(0), c.quad(1)}};
  }
  UNPACK {
    const auto code = [&](u32 i) {
      return minus(fields<2>(word(p.low, i), b % 4 * 2) | fields<1>(word(p.high, i), b) << 2, 4);
    };
    Block result = block(code, 0);
    UNROLL (group, 2) {
      const u32 j = 2 * b + group, low = byte(p.head, j % 8) >> j / 8 * 4 & 15;
      const u32 high = byte(p.head, 8 + j % 4) >> j / 4 * 2 & 3;
      result.scale[group] = half_to_float(p.head.w) * float(int(low | high << 4) - 32);
    }
    return result;
  }
};

// Q4_K and Q5_K: two halves, then eight scales and eight minimums of six bits.
template <class Code>
DEVICE Block six_bit_scales(Code code, uint4 head, u32 b) {
  const auto field = [&](u32 tops, u32 shift) {
    const u32 four =
        b < 4 ? fields<6>(tops, 0) : fields<4>(head.w, shift) | fields<2>(tops, 6) << 4;
    return float(four >> b % 4 * 8 & 0xff);
  };
  return block(code, half_to_float(head.x) * field(head.y, 0),
               half_to_float(head.x >> 16) * field(head.z, 4));
}

struct Q4_K : Format<144, 1, true> {
  FETCH { return {c.quad(0), {c.quad(1 + b / 2 * 2), c.quad(2 + b / 2 * 2)}}; }
  UNPACK {
    return six_bit_scales([&](u32 i) { return fields<4>(word(p.low, i), b % 2 * 4); }, p.head, b);
  }
};

struct Q5_K : Format<176, 1, true> {
  FETCH {
    return {c.quad(0), {c.quad(3 + b / 2 * 2), c.quad(4 + b / 2 * 2)}, {c.quad(1), c.quad(2)}};
  }
  UNPACK {
    const auto code = [&](u32 i) {
      return fields<4>(word(p.low, i), b % 2 * 4) | fields<1>(word(p.high, i), b) << 4;
    };
    return six_bit_scales(code, p.head, b);
  }
};

struct Q6_K : Format<210, 2> {
  FETCH {
    const u32 low = b / 4 * 4 + b % 2 * 2, high = 8 + b / 4 * 2;
    return {c.quad(12),
            {c.quad(low), c.quad(low + 1)},
            {c.quad(high), c.quad(high + 1)},
            {c.tail(13, 0)}};
  }
  UNPACK {
    const auto code = [&](u32 i) {
      const u32 low = fields<4>(word(p.low, i), b / 2 % 2 * 4);
      return minus(low | fields<2>(word(p.high, i), b % 4 * 2) << 4, 32);
    };
    Block result = block(code, 0);
    UNROLL (group, 2) {
      const signed char scale = byte(p.head, 2 * b + group);
      result.scale[group] = half_to_float(p.extra[0]) * float(scale);
    }
    return result;
  }
};

struct IQ4_XS : Format<136> {
  FETCH { return {{}, {c.quad(b)}, {}, {c.tail(8, 0), c.tail(8, 1)}}; }
  UNPACK {
    const int scale = (p.extra[1] >> 4 * b & 15) | (p.extra[0] >> (16 + 2 * b) & 3) << 4;
    const auto code = [&](u32 i) { return iq4_levels(nibbles(p.low[0], i)); };
    return block(code, half_to_float(p.extra[0]) * float(scale - 32));
  }
};

// Four E2M1 values, doubled: those of a word's low nibbles, or of its high ones.
DEVICE u32 fp4_levels(u32 bytes, bool high) {
  constexpr uint4 LEVELS = {0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc};
  return __byte_perm(look_up(LEVELS, bytes), look_up(LEVELS, bytes >> 16), high ? 0x7531 : 0x6420);
}

struct MXFP4 : Format<136> {
  FETCH { return {{}, {c.quad(b)}, {}, {c.tail(8, b / 4)}}; }
  UNPACK {
    const u32 exponent = p.extra[0] >> b % 4 * 8 & 0xff;
    const float scale = __uint_as_float(max(exponent, 1u) - 1 << 23);
    const auto code = [&](u32 i) { return fp4_levels(word(p.low[0], i % 4), i / 4); };
    return block(code, scale < SCALE_FLOOR ? 0 : scale);
  }
};

struct NVFP4 : Format<144, 2> {
  FETCH { return {c.quad(8), {c.quad(b)}}; }
  UNPACK {
    const auto code = [&](u32 i) { return fp4_levels(word(p.low[0], i / 4 * 2 + i % 2), i & 2); };
    Block result = block(code, 0);
    UNROLL (group, 2) {  // E4M3's bits are those of a half that is 256 times smaller.
      const u32 bits = byte(p.head, 2 * b + group);
      result.scale[group] = bits == 0x7f ? 0 : half_to_float((bits & 0x7f) << 7) * 128;
    }
    return result;
  }
};

struct TQ2_0 : Format<66> {
  FETCH { return {{}, {c.quad(b / 4 * 2), c.quad(b / 4 * 2 + 1)}, {}, {c.tail(4, 0)}}; }
  UNPACK {
    const auto code = [&](u32 i) { return minus(fields<2>(word(p.low, i), b % 4 * 2), 1); };
    return block(code, half_to_float(p.extra[0]));
  }
};

// Digit `place`, in base 3, of four bytes that count 256ths.
DEVICE u32 trits(u32 bytes, u32 place) {
  const u32 power = 0x511b090301ull >> 8 * place & 0xff;
  const auto two = [&](u32 shift) { return ((bytes >> shift & 0xff00ff) * power & 0xff00ff) * 3; };
  return __byte_perm(two(0), two(8), 0x7351);
}

// Five digits of 32 bytes, then five of 16 bytes, then four of 4 bytes.
struct TQ1_0 : Format<54> {
  FETCH {
    return {{}, {c.quad(b < 5 ? 0 : 2), c.quad(b < 5 ? 1 : 2)}, {}, {c.tail(3, 1), c.tail(3, 0)}};
  }
  UNPACK {
    const auto code = [&](u32 i) {
      const bool last = b == 7 && i >= 4;
      const u32 place = last ? i - 4 : b < 5 ? b : 2 * (b - 5) + i / 4;
      return minus(trits(last ? p.extra[1] : word(p.low, i), place), 1);
    };
    return block(code, half_to_float(p.extra[0]));
  }
};

// Floats as they are, which only the float kernels read.
struct F32 : Format<1024> {};
struct F16 : Format<512> {};
struct BF16 : Format<512> {};

// Block b of a chunk, in floats.
template <class F>
DEVICE void decode(F, Chunk chunk, u32 b, float (&weights)[32]) {
  const Block block = F::unpack(F::fetch(chunk, b), b);
  UNROLL (i, 32) {
    weights[i] = block.scale[i / 16] * float((signed char)(block.codes[i / 4] >> i % 4 * 8));
    if (F::MINIMUMS) weights[i] -= block.minimum[i / 16];
  }
}

DEVICE void decode(F32, Chunk chunk, u32 b, float (&weights)[32]) {
  UNROLL (i, 32) weights[i] = __uint_as_float(word(chunk.quad(8 * b + i / 4), i % 4));
}

DEVICE void decode(F16, Chunk chunk, u32 b, float (&weights)[32]) {
  UNROLL (i, 32) weights[i] = half_to_float(pair(chunk.quad(4 * b + i / 8), i % 8));
}

DEVICE void decode(BF16, Chunk chunk, u32 b, float (&weights)[32]) {
  UNROLL (i, 32) weights[i] = __uint_as_float(pair(chunk.quad(4 * b + i / 8), i % 8) << 16);
}
