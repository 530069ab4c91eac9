// The step hash of each row of logits: BLAKE3, from its specification. A thread takes a chunk of
// 1,024 bytes, and the grid is (subtrees, rows).
#include "last_block.cuh"

constexpr u32 THREADS = 128, CHUNKS = (VOCABULARY + 255) / 256;
constexpr u32 SUBTREES = (CHUNKS + THREADS - 1) / THREADS;
static_assert(SUBTREES <= THREADS, "one thread block must join them");
enum Flags : u32 { CHUNK_START = 1, CHUNK_END = 2, PARENT = 4, ROOT = 8 };

struct Chain {
  u32 words[8];

  static DEVICE Chain initial() {
    return {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
            0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
  }
};

struct Message {
  u32 words[16];
};

DEVICE Chain compress(Chain chain, Message message, u32 counter, u32 bytes, u32 flags) {
  u32 v[16];
  UNROLL (i, 8) v[i] = chain.words[i];
  UNROLL (i, 4) v[8 + i] = Chain::initial().words[i];
  v[12] = counter, v[13] = 0, v[14] = bytes, v[15] = flags;
  const auto turned = [](u32 x, int bits) { return __funnelshift_r(x, x, bits); };
  UNROLL (round, 7) {
    // Four columns, then four diagonals, each with two words of the message.
    UNROLL (i, 8) {
      const int slant = i / 4;
      u32 &a = v[i % 4], &b = v[4 + (i + slant) % 4];
      u32 &c = v[8 + (i + 2 * slant) % 4], &d = v[12 + (i + 3 * slant) % 4];
      UNROLL (half, 2) {
        a += b + message.words[2 * i + half], d = turned(d ^ a, half ? 8 : 16);
        c += d, b = turned(b ^ c, half ? 7 : 12);
      }
    }
    const int order[] = {2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8};
    const Message before = message;
    UNROLL (i, 16) message.words[i] = before.words[order[i]];
  }
  UNROLL (i, 8) chain.words[i] = v[i] ^ v[8 + i];
  return chain;
}

DEVICE Message message_at(const u32* row, u32 first) {
  Message message = {};
  if (VOCABULARY % 4 == 0) {
    UNROLL (i, 4)
      if (first + 4 * i < VOCABULARY) {
        const uint4 four = *(const uint4*)(row + first + 4 * i);
        u32* to = message.words + 4 * i;
        to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
      }
  } else {
    UNROLL (i, 16)
      if (first + i < VOCABULARY) message.words[i] = row[first + i];
  }
  return message;
}

DEVICE Chain hash_chunk(const u32* row, u32 chunk) {
  const u32 start = 256 * chunk, end = min(start + 256, VOCABULARY);
  Chain chain = Chain::initial();
  Message next = message_at(row, start);
#pragma unroll 1
  for (u32 first = start; first < end; first += 16) {
    const Message message = next;
    next = message_at(row, first + 16);
    const u32 ends = CHUNK_END | (CHUNKS == 1 ? ROOT : 0);
    const u32 flags = (first == start ? CHUNK_START : 0) | (first + 16 >= end ? ends : 0);
    chain = compress(chain, message, chunk, 4 * min(16, end - first), flags);
  }
  return chain;
}

// Joins the first `count` threads' chains in pairs, level by level. Thread 0 gets the result.
DEVICE Chain join(Chain chain, u32 count, bool is_root) {
  __shared__ Chain level[THREADS];
#pragma unroll 1
  for (const u32 own = threadIdx.x; count > 1; count = (count + 1) / 2) {
    level[own] = chain;
    __syncthreads();
    if (2 * own + 1 < count) {
      Message both;
      UNROLL (i, 16) both.words[i] = level[2 * own + i / 8].words[i % 8];
      chain = compress(Chain::initial(), both, 0, 64, PARENT | (is_root && count == 2 ? ROOT : 0));
    } else if (2 * own < count) {
      chain = level[2 * own];
    }
    __syncthreads();
  }
  return chain;
}

struct Tree {
  u32 arrivals;
  Chain subtrees[THREADS];
};

// `hashes` is in the host's memory.
KERNEL(THREADS) hash_rows(uint2* hashes, const u32* logits, Tree* trees) {
  const u32 first = blockIdx.x * THREADS, chunk = min(first + threadIdx.x, CHUNKS - 1);
  Chain chain = hash_chunk(logits + u64(blockIdx.y) * VOCABULARY, chunk);
  chain = join(chain, min(THREADS, CHUNKS - first), SUBTREES == 1);
  Tree& tree = trees[blockIdx.y];
  if (threadIdx.x == 0) tree.subtrees[blockIdx.x] = chain;
  if (!is_last_block(&tree.arrivals)) return;
  UNROLL (i, 8) chain.words[i] = __ldcg(tree.subtrees[threadIdx.x % SUBTREES].words + i);
  chain = join(chain, SUBTREES, true);
  if (threadIdx.x == 0) hashes[blockIdx.y] = {chain.words[0], chain.words[1]};
}
