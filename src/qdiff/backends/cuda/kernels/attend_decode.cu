// Attention under `exact` for one new token of each sequence. Tiles are independent, so they run
// side by side, and a second kernel joins them in order.
#include "exact_attention.cuh"

constexpr u32 WARPS = 8;  // And as many query heads in a thread block.

struct Partial {
  float4 softmax;  // The peak, the mass and the mix's scale.
  float mix[HEAD_SIZE];
};

// [tiles, heads]
DEVICE Partial* partials_of(Place place) { return global<Partial>(place.scratch); }

// Dot products of 16-bit codes: row g of `a` with rows 2t and 2t + 1 of `b`. The tensor cores'
// upper eight rows take a's high bytes and the lower eight its low bytes.
template <int K>
DEVICE float2 wide_dots(const uint4 (&a)[K], const uint4 (&b)[K]) {
  int by_high[4] = {}, by_low[4] = {};
  UNROLL (k, K) {
    const uint4 rows = {a[k].x, a[k].z, a[k].y, a[k].w};
    mma32(by_high, rows, b[k].x, b[k].y);
    mma32(by_low, rows, b[k].z, b[k].w);
  }
  const auto whole = [&](int i) {
    const u32 top = by_high[i], middle = by_high[2 + i] + by_low[i];
    return float(int((top << 16) + (middle << 8) + by_low[2 + i]));
  };
  return {whole(0), whole(1)};
}

// The grid is (key/value heads x sets of eight query heads, tiles at once, tokens). In a tile, each
// warp scores eight keys, then weighs for one head, then mixes every eighth run of elements.
KERNEL(32 * WARPS) attend_tiles(Attention a) {
  __shared__ Query queries[WARPS];
  __shared__ float2 dots[WARPS][32];
  __shared__ uint4 weights[WARPS][2][4];

  release_next_kernel();
  const u32 token = blockIdx.z, kv_head = blockIdx.x % a.kv_heads, g = lane() / 4, t = lane() % 4;
  const u32 skipped = blockIdx.x / a.kv_heads * WARPS, heads = min(WARPS, a.group() - skipped);
  const u32 first_head = kv_head * a.group() + skipped;
  const Place place = a.places[token];
  const u32 newest = place.position / 64, oldest = a.oldest_seen(place.position) / 64;
  if (place.pads() || blockIdx.y > newest - oldest) return;
  Tile* next = &tile_of(a, place, newest - blockIdx.y, kv_head);
  Partial* partials = partials_of(place) + first_head;
  if (warp() == 0) prefetch(next, sizeof(Tile));
  await_previous_kernel();

  if (warp() < heads) round_query(a, token, first_head + warp(), queries[warp()]);
  if (blockIdx.y == 0) {
    // With more than eight heads to a group, several thread blocks store the same bytes.
    if (warp() == WARPS - 1) store_key(a, token, kv_head, *next, place.position % 64);
    if (warp() == WARPS - 2) store_value(a, token, kv_head, *next, place.position % 64);
  }
  __syncthreads();
  uint4 query[STEPS];
  UNROLL (k, STEPS) query[k] = queries[min(g, heads - 1)].codes[k][t];

  for (int index = newest - blockIdx.y; index >= int(oldest); index -= gridDim.y) {
    const Tile& tile = *global<Tile>((u8*)next);
    const bool has_next = index >= int(oldest + gridDim.y);
    if (has_next) next = &tile_of(a, place, index - gridDim.y, kv_head);
    constexpr int RUNS = (HEAD_SIZE / 8 + WARPS - 1) / WARPS;
    uint4 keys[STEPS], values[RUNS][2];
    UNROLL (k, STEPS) keys[k] = tile.keys[k][8 * warp() + g][t];
    const float2 scales[2] = {tile.scales[2 * lane()], tile.scales[2 * lane() + 1]};
    UNROLL (i, RUNS)
      UNROLL (k, 2) values[i][k] = tile.values[k][(8 * (warp() + WARPS * i) + g) % HEAD_SIZE][t];
    if (warp() == 0 && has_next) prefetch(next, sizeof(Tile));
    dots[g][4 * warp() + t] = wide_dots(query, keys);
    __syncthreads();

    Partial* results = partials + u64(index) * a.heads;
    if (warp() < heads) {
      const float2 dot = dots[warp()][lane()];
      const float scale = queries[warp()].scale;
      float scores[2] = {dot.x * (scale * scales[0].x), dot.y * (scale * scales[1].x)};
      u32 codes[2];
      Softmax softmax;
      softmax.weigh<32>(
          codes, scores, false, true,
          [&](int i) { return a.sees(place.position, 64 * index + 2 * lane() + i); },
          [&](int i) { return scales[i].y; }, a.failed);
      UNROLL (i, 2) store_code(weights[warp()][g / 4][t], g % 4 * 2 + i, codes[i]);
      if (lane() == 0) results[warp()].softmax = {softmax.peak, softmax.mass, softmax.scale, 0};
    }
    __syncthreads();

    const uint4 weight[2] = {weights[min(g, heads - 1)][0][t], weights[min(g, heads - 1)][1][t]};
    UNROLL (i, RUNS) {
      const u32 element = 8 * (warp() + WARPS * i) + 2 * t;
      const float2 mix = wide_dots(weight, values[i]);
      if (g < heads && element < HEAD_SIZE) *(float2*)&results[g].mix[element] = mix;
    }
  }
}

// The grid is (heads, tokens), and a thread takes one element.
KERNEL(HEAD_SIZE) join_tiles(Attention a) {
  // A batch's loads fly together.
  constexpr u32 BATCH = HEAD_SIZE > 256 ? 16 : 32, QUADS = sizeof(Partial) / 16;
  __shared__ Partial batch[BATCH];
  release_next_kernel();
  const u32 head = blockIdx.x, token = blockIdx.y;
  const Place place = a.places[token];
  const Partial* partials = partials_of(place) + head;
  const u32 newest = place.position / 64;
  float& out = a.out[(u64(token) * a.heads + head) * HEAD_SIZE + threadIdx.x];
  await_previous_kernel();
  if (place.pads()) return void(out = 0);

  Running running(a, head);
  float mix = 0;
  for (u32 first = a.oldest_seen(place.position) / 64; first <= newest; first += BATCH) {
    const u32 count = min(BATCH, newest + 1 - first);
    for (u32 i = threadIdx.x; i < count * QUADS; i += HEAD_SIZE) {
      const uint4* from = (const uint4*)&partials[u64(first + i / QUADS) * a.heads];
      copy_to_shared((uint4*)batch + i, from + i % QUADS);
    }
    await_copies();
    __syncthreads();
#pragma unroll 8
    for (u32 i = 0; i < count; i++) {
      const float4 softmax = batch[i].softmax;
      running.join({softmax.x, softmax.y, softmax.z});
      mix = running.mixed(mix, batch[i].mix[threadIdx.x]);
    }
    __syncthreads();
  }
  out = running.result(mix);
}
