// What the formats of weights share. weights.py lays them out.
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
