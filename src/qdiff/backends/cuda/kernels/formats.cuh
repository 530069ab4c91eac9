// The formats of weights, as weights.py lays them out.
//
// A tile is 32 rows by one chunk of 256 columns. Each row's bytes are cut into quads of 16, and
// the rows' quads interleave, so that a warp reads 512 bytes at once. A format has two steps,
// `fetch` and `unpack`, so that a kernel can compute while its loads are in flight.
#pragma once

#include "numerics.cuh"

// One row of one tile.
struct Chunk {
  const u8* tile;
  u32 row;

  DEVICE uint4 quad(u32 i) const { return load_stream((const uint4*)tile + 32 * i + row); }
  // The words that remain after `quads` whole quads.
  DEVICE u32 tail(u32 quads, u32 i) const {
    return __ldg((const u32*)tile + 128 * quads + 32 * i + row);
  }
};

// The bytes that one block of 32 weights needs. Those that a format leaves unset cost nothing.
struct Packed {
  uint4 head, low[2], high[2];
  u32 extra[2];
};

// 32 weights as `scale * code - minimum`, with codes of one signed byte, in one group or two.
struct Block {
  u32 codes[8];
  float scale[2], minimum[2];
};

DEVICE u32 word(uint4 quad, u32 i) {
  return i & 2 ? (i & 1 ? quad.w : quad.z) : (i & 1 ? quad.y : quad.x);
}
DEVICE u32 word(const uint4 (&quads)[2], u32 i) { return word(quads[i / 4], i % 4); }
DEVICE u32 byte(uint4 quad, u32 i) { return word(quad, i / 4) >> 8 * (i % 4) & 0xff; }
DEVICE u32 pair(uint4 quad, u32 i) { return word(quad, i / 2) >> 16 * (i % 2); }

// The field of BITS bits that starts at `shift` in each byte.
template <int BITS>
DEVICE u32 fields(u32 bytes, u32 shift) {
  return bytes >> shift & 0x01010101 * ((1 << BITS) - 1);
}

// Subtracts from each byte. No borrow crosses, as the bytes are under 128.
DEVICE u32 minus(u32 bytes, u32 zero) { return (bytes + 0x01010101 * (128 - zero)) ^ 0x80808080; }

// Word i of a block whose first 16 codes are the low nibbles of a quad.
DEVICE u32 nibbles(uint4 quad, u32 i) { return fields<4>(word(quad, i % 4), i / 4 * 4); }
DEVICE u32 fifth_bits(u32 bits, u32 i) { return (bits >> 4 * i & 15) * 0x02040810 & 0x10101010; }

// IQ4's sixteen levels. One permutation looks up eight, so a third picks between two of them.
DEVICE u32 iq4_levels(u32 nibbles) {
  const u32 indices = __byte_perm(nibbles | nibbles >> 4, 0, 0x4420), low = indices & 0x7777;
  return __byte_perm(__byte_perm(0xbfad9881, 0xf6eaddcf, low),
                     __byte_perm(0x26190d01, 0x71594535, low), 0x3210 | (indices & 0x8888) >> 1);
}

template <class Code>
DEVICE Block block(Code code, float scale, float minimum = 0) {
  Block result;
  UNROLL (i, 8) result.codes[i] = code(i);
  result.scale[0] = result.scale[1] = scale;
  result.minimum[0] = result.minimum[1] = minimum;
  return result;
}

template <int CHUNK_BYTES, int GROUPS_ = 1, bool MINIMUMS_ = false, int PARTS_ = 1>
struct Format {
  static constexpr int TILE_BYTES = (CHUNK_BYTES + 3) / 4 * 4 * 32;
  static constexpr int GROUPS = GROUPS_;  // Scales in a block.
  static constexpr bool MINIMUMS = MINIMUMS_;
  static constexpr int PARTS = PARTS_;  // Blocks that meet the same 32 activations.
};

#define FETCH static DEVICE Packed fetch(Chunk c, u32 b)
#define UNPACK static DEVICE Block unpack(const Packed& p, u32 b)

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
