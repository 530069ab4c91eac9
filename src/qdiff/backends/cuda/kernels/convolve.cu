// A causal convolution of each channel. A thread takes one channel of one token.
#include "numerics.cuh"
#include "places.cuh"

constexpr u32 KEPT = TAPS - 1;  // The inputs in the state.

// A sequence's first token does all that reads or writes its state, so no other thread races it.
KERNEL(256)
convolve(float* out, const float* x, const float* weights, const float* bias, u32 channels,
         const Place* places, u64 layer) {
  release_next_kernel();
  const u32 token = blockIdx.y, channel = min(256 * blockIdx.x + threadIdx.x, channels - 1);
  const Place place = places[token];
  const bool is_first = starts_sequence(places, token);
  float* state = global<float>(place.state + layer) + channel;
  float taps[TAPS], window[TAPS];
  UNROLL (i, TAPS) taps[i] = weights[i * channels + channel];
  UNROLL (i, KEPT) window[i] = is_first && place.position ? state[i * channels] : 0.0f;
  const float offset = bias ? bias[channel] : 0.0f;
  await_previous_kernel();
  if (256 * blockIdx.x + threadIdx.x >= channels) return;

  const auto at = [&](u32 row) { return u64(row) * channels + channel; };
  const auto advance = [&](u32 row) {
    window[KEPT] = x[at(row)];
    float y = window[0] * taps[0];
    UNROLL (i, KEPT) y += window[i + 1] * taps[i + 1];
    if (bias) y += offset;
    out[at(row)] = flush(SILU ? silu(y) : y);
    UNROLL (i, KEPT) window[i] = window[i + 1];
  };
  if (place.pads()) {
    out[at(token)] = 0;
  } else if (is_first) {
    for (u32 i = 0; i < min(place.left, KEPT); i++) advance(token + i);
    const u32 end = token + place.left;
    UNROLL (i, KEPT) state[i * channels] = place.left > KEPT ? x[at(end - KEPT + i)] : window[i];
  } else if (token >= KEPT && places[token - KEPT].left == place.left + KEPT) {
    UNROLL (i, KEPT) window[i] = x[at(token - KEPT + i)];
    advance(token);
  }
}
