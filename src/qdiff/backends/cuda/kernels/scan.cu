// The gated delta rule and Mamba-2, token by token, with the state in registers.
//
// A thread block owns 16 columns of one head's state, and eight lanes a column. Lane i holds
// elements i, i + 8, ..., which are the terms of the definition's running sum i.
#include "numerics.cuh"
#include "places.cuh"

constexpr u32 LANES = 8, COLUMNS = 16, THREADS = LANES * COLUMNS, EACH = KEY_SIZE / LANES;
constexpr u32 BATCH = COLUMNS;  // Tokens that are fetched together, each by eight lanes.
constexpr u32 KEYS = KEY_HEADS * KEY_SIZE, VALUES = HEADS * VALUE_SIZE, ROW = 2 * KEYS + VALUES;

// One number for each head and token, and the vectors of the formula that it still needs.
struct Factor {
  const float *values, *vectors[2];
};

DEVICE float decay_of(float x0, const float* x1, const float* x2, u32 i){DECAY} DEVICE
    float beta_of(float x0, const float* x1, const float* x2, u32 i) {
  BETA
}

struct Token {
  float4 query[EACH / 4][LANES], key[EACH / 4][LANES];
  float values[COLUMNS], decay, beta;
};

DEVICE float dot(const float (&a)[EACH], const float (&b)[EACH]) {
  float sum = a[0] * b[0];
  UNROLL (i, EACH - 1) sum += a[i + 1] * b[i + 1];
  return sum_over<LANES>(sum);
}

// A lane's elements lie in quads, `stride` apart.
DEVICE void load(float (&x)[EACH], const float4* from, u32 stride) {
  UNROLL (i, EACH / 4) {
    const float4 four = from[i * stride];
    x[4 * i] = four.x, x[4 * i + 1] = four.y, x[4 * i + 2] = four.z, x[4 * i + 3] = four.w;
  }
}

DEVICE void store(const float (&x)[EACH], float4* to, u32 stride) {
  UNROLL (i, EACH / 4) to[i * stride] = {x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]};
}

DEVICE void to_unit_length(float (&x)[EACH], float epsilon, int* failed) {
  const float squares = dot(x, x);
  require_finite(squares, failed);
  const float factor = 1.0f / sqrtf(squares + epsilon);
  UNROLL (i, EACH) x[i] = flush(x[i] * factor);
}

// The grid is (columns, runs), or without `runs` (columns, tokens). A sequence's first run takes
// all of its tokens.
KERNEL(THREADS)
scan(float* out, const float* x, Factor decays, Factor betas, const float* skips, float epsilon,
     float scale, const Place* places, u32 step_tokens, const Run* runs, u64 layer, int* failed) {
  __shared__ Token batch[BATCH];
  release_next_kernel();
  const u32 own = threadIdx.x % LANES, column = threadIdx.x / LANES, start = COLUMNS * blockIdx.x;
  const u32 head = start / VALUE_SIZE;
  const u32 key_head = TILED ? head % KEY_HEADS : head / (HEADS / KEY_HEADS);
  const Run run = runs ? runs[blockIdx.y] : Run{blockIdx.y, 1};
  const Place place = places[run.first];
  const bool works = run.tokens && starts_sequence(places, run.first);
  float4* kept = global<float4>(place.state + layer) + start * KEY_SIZE / 4 + threadIdx.x;
  float state[EACH] = {};
  if (works && place.position) load(state, kept, THREADS);
  const float skip = skips ? skips[head] : 0.0f;
  await_previous_kernel();

  for (u32 token = blockIdx.y * LANES + own; token < step_tokens; token += gridDim.y * LANES)
    if (places[token].pads()) out[u64(token) * VALUES + start + column] = 0;
  if (!works) return;

  for (u32 done = 0; done < place.left; done += BATCH) {
    const u32 count = min(BATCH, place.left - done), first = run.first + done;
    float query[EACH], key[EACH];
    if (warp() * 32 / LANES < count) {
      const u32 token = first + min(column, count - 1), at = token * HEADS + head;
      const float *row = x + u64(token) * ROW, *heads = row + key_head * KEY_SIZE + own;
      UNROLL (i, EACH) query[i] = heads[LANES * i], key[i] = heads[KEYS + LANES * i];
      Token& to = batch[column];
      const float decay = decays.values[at], beta = betas.values[at];
      UNROLL (i, 2) to.values[own + LANES * i] = row[2 * KEYS + start + own + LANES * i];
      to.decay = flush(decay_of(decay, decays.vectors[0], decays.vectors[1], head));
      to.beta = flush(beta_of(beta, betas.vectors[0], betas.vectors[1], head));
      if (CORRECTS) to_unit_length(query, epsilon, failed), to_unit_length(key, epsilon, failed);
      store(query, &to.query[0][own], LANES);
      store(key, &to.key[0][own], LANES);
    }
    __syncthreads();
#pragma unroll 2
    for (u32 t = 0; t < count; t++) {
      const Token& token = batch[t];
      load(key, &token.key[0][own], LANES);
      load(query, &token.query[0][own], LANES);
      const float value = token.values[column];
      UNROLL (i, EACH) state[i] *= token.decay;
      const float update = flush(token.beta * (CORRECTS ? value - dot(state, key) : value));
      UNROLL (i, EACH) state[i] = flush(state[i] + key[i] * update);
      const float y = dot(state, query) * scale;
      if (own == 0)
        out[u64(first + t) * VALUES + start + column] = flush(skips ? y + skip * value : y);
    }
    __syncthreads();
  }
  store(state, kept, THREADS);
}
