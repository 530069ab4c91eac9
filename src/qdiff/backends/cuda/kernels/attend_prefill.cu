// Attention under `exact` for runs of tokens, on integer tensor cores.
#include "exact_attention.cuh"

// A warp rounds one head: a query into `queries` [heads, tokens], a key or a value into the cache.
KERNEL(128) store_heads(Attention a, Query* queries) {
  await_previous_kernel();
  const u32 token = blockIdx.y, head = 4 * blockIdx.x + warp();
  const Place place = a.places[token];
  if (place.pads()) {
    float* out = a.out + (u64(token) * a.heads + head) * HEAD_SIZE;
    if (head < a.heads)
      UNROLL (i, STEPS) out[32 * i + lane()] = 0;
    return;
  }
  if (head < a.heads) return round_query(a, token, head, queries[head * gridDim.y + token]);
  const u32 kv_head = (head - a.heads) / 2;
  if (kv_head >= a.kv_heads) return;
  Tile& tile = tile_of(a, place, place.position / 64, kv_head);
  if ((head - a.heads) % 2)
    store_value(a, token, kv_head, tile, place.position % 64);
  else
    store_key(a, token, kv_head, tile, place.position % 64);
}

// 16 x 8 dot products of 16-bit codes, from four products of bytes. A partial sum may wrap, but
// the definition keeps the whole within 32 bits.
template <int K>
DEVICE void wide_dots(int (&sums)[4], const uint4 (&high)[K], const uint4 (&low)[K],
                      const uint4 (&b)[K]) {
  UNROLL (i, 4) sums[i] = 0;
  UNROLL (k, K) mma32(sums, high[k], b[k].x, b[k].y);
  UNROLL (i, 4) sums[i] = u32(sums[i]) << 8;
  UNROLL (k, K) {
    mma32(sums, high[k], b[k].z, b[k].w);
    mma32(sums, low[k], b[k].x, b[k].y);
  }
  UNROLL (i, 4) sums[i] = u32(sums[i]) << 8;
  UNROLL (k, K) mma32(sums, low[k], b[k].z, b[k].w);
}

// A warp takes one head of a run of up to 16 tokens through their tiles. The warps of a thread
// block are neighbouring heads, which find each other's keys and values in L1. The registers hold
// the mix of SLICE elements, so a larger head takes several thread blocks.
KERNEL(128, 2)
attend(Attention a, const Query* queries, u32 step_tokens, const Run* runs) {
  await_previous_kernel();
  const u32 head = 4 * blockIdx.x + warp(), g = lane() / 4, t = lane() % 4;
  const auto [first, tokens] = runs[blockIdx.y];
  if (head >= a.heads || !tokens) return;
  const Place place = a.places[first];
  const u32 last_position = place.position + tokens - 1;

  const Query* query[2];
  u32 position[2];
  UNROLL (r, 2) {
    const u32 offset = min(g + 8 * r, tokens - 1);
    query[r] = queries + head * step_tokens + first + offset;
    position[r] = place.position + offset;
  }
  const auto operand = [&](int k, bool is_low) {
    const uint4 upper = query[0]->codes[k][t], lower = query[1]->codes[k][t];
    return is_low ? uint4{upper.z, lower.z, upper.w, lower.w}
                  : uint4{upper.x, lower.x, upper.y, lower.y};
  };
  // The queries wait in shared memory, which leaves their registers to the softmax and the mix.
  constexpr int WAITING = STEPS < 8 ? STEPS : 8;
  __shared__ uint4 operands[WAITING][2][128];
  UNROLL (k, WAITING)
    UNROLL (is_low, 2) operands[k][is_low][threadIdx.x] = operand(k, is_low);
  __syncwarp();
  const float query_scale[2] = {query[0]->scale, query[1]->scale};
  const u32 kv_head = head / a.group();

  const u32 slice = SLICE == HEAD_SIZE ? 0 : min(blockIdx.z * SLICE, HEAD_SIZE - SLICE);
  Running running[2] = {{a, head}, {a, head}};
  float mix[SLICE / 8][4] = {};
  for (u32 index = a.oldest_seen(place.position) / 64; index <= last_position / 64; index++) {
    const Tile& tile = tile_of(a, place, index, kv_head);
    uint4 high[STEPS], low[STEPS];
    UNROLL (k, STEPS) {
      high[k] = k < WAITING ? operands[k % WAITING][0][threadIdx.x] : operand(k, false);
      low[k] = k < WAITING ? operands[k % WAITING][1][threadIdx.x] : operand(k, true);
    }
    // Slot i of a row is the key `key(i)`.
    const auto key = [&](int i) { return i / 2 * 8 + 2 * t + i % 2; };
    float scores[2][16], value_scales[16];
    UNROLL (j, 8) {
      uint4 keys[STEPS];
      UNROLL (k, STEPS) keys[k] = tile.keys[k][8 * j + g][t];
      int dots[4];
      wide_dots(dots, high, low, keys);
      const float4 scales = ((const float4*)tile.scales)[4 * j + t];
      value_scales[2 * j] = scales.y, value_scales[2 * j + 1] = scales.w;
      UNROLL (r, 2) {
        scores[r][2 * j] = float(dots[2 * r]) * (query_scale[r] * scales.x);
        scores[r][2 * j + 1] = float(dots[2 * r + 1]) * (query_scale[r] * scales.z);
      }
    }

    const bool sees_all = 64 * index + 63 <= place.position && a.sees(last_position, 64 * index);
    u32 codes[2][16];
    UNROLL (r, 2) {
      const bool sees_any = a.oldest_seen(position[r]) / 64 <= index && index <= position[r] / 64;
      Softmax softmax;
      softmax.weigh<4>(
          codes[r], scores[r], sees_all, sees_any,
          [&](int i) { return a.sees(position[r], 64 * index + key(i)); },
          [&](int i) { return value_scales[i]; }, a.failed);
      running[r].join(softmax);
    }

    uint4 weights_high[2], weights_low[2];
    UNROLL (k, 2) {
      const auto four = [&](int r, int first) {
        const u32* from = codes[r] + 8 * k + first;
        return Bytes(from[0], from[1], from[2], from[3]);
      };
      const Bytes x = four(0, 0), y = four(1, 0), z = four(0, 4), w = four(1, 4);
      weights_high[k] = {x.high, y.high, z.high, w.high};
      weights_low[k] = {x.low, y.low, z.low, w.low};
    }
    UNROLL (n, SLICE / 8) {
      const u32 element = slice + 8 * n + g;
      const uint4 values[2] = {tile.values[0][element][t], tile.values[1][element][t]};
      int dots[4];
      wide_dots(dots, weights_high, weights_low, values);
      UNROLL (i, 4) mix[n][i] = running[i / 2].mixed(mix[n][i], float(dots[i]));
    }
  }

  UNROLL (r, 2) {
    const u32 token = g + 8 * r;
    if (token >= tokens) break;
    float2* out = (float2*)(a.out + (u64(first + token) * a.heads + head) * HEAD_SIZE + slice);
    UNROLL (n, SLICE / 8)
      out[4 * n + t] = {running[r].result(mix[n][2 * r]), running[r].result(mix[n][2 * r + 1])};
  }
}
