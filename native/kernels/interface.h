// What the executor and the kernels share. The kernels are compiled once per instruction set, and
// each copy is reached through one `Kernels` table.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace qdiff {

constexpr int kStepTokens = 256;  // The most tokens in a step.
constexpr int kPanelRows = 32;    // Rows of a matrix in one task. Matrices are padded to this.
constexpr int kMaxHeadSize = 576, kMaxExperts = 512, kMaxTaps = 8, kMaxKeySize = 256;
constexpr int kMaxRowInputs = 4, kMaxInstructions = 96;  // Of a row operation, and a formula.
constexpr int kQueryBlock = 48;                          // Queries in one attention task.

// From the definition of `exact`.
constexpr int kChunk = 256;
constexpr int kTile = 64;
constexpr float kFloor = 0x1p-32f;
constexpr int kScaleFloorExponent = -48;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

struct Arithmetic {
  float floor;                    // Results under it become zero: kFloor for `exact`, else 0.
  std::atomic<bool>* overflowed;  // Set when a value that must be rounded is not finite.
};

// The fields of numerics/rounding.py's classes.
struct Rounding {
  enum class Kind { f16, bf16, blocks } kind;
  int block, limit;
  bool lopsided;
  enum class FromExtreme { scale, factor, both } from_extreme;
  bool ties_away, half_scale;
  enum class Totals { codes, half, half_operands, inputs } totals;

  bool wide() const { return limit > 128; }
};

// One chunk of one token's integer activations, in three parts, since a kernel streams only two.
struct alignas(64) ChunkPairs {
  int16_t codes[kChunk];  // Each four in the order 0, 2, 1, 3: a word's even bytes, then its odd.
};
struct alignas(64) ChunkBytes {
  int8_t low[kChunk], high[kChunk];  // A code is 256 * high + low.
};
struct alignas(64) ChunkScales {
  float scales[8];
  float totals32[8];  // The activations' sums, which multiply the weights' minimums.
  int32_t sums32[8];  // The codes' sums, which multiply the weights' zero point.
  int32_t sums16[16];
  float totals16[16];
  uint32_t crossed16[16], crossed32[8];  // Only for zen.h.
};

// Integer activations, laid over a buffer by chunk, then by token.
struct Quantized {
  ChunkPairs* pairs;
  ChunkBytes* bytes;
  ChunkScales* scales;
  int tokens;

  static constexpr size_t kChunkBytes =
      sizeof(ChunkPairs) + sizeof(ChunkBytes) + sizeof(ChunkScales);

  static Quantized over(void* buffer, int tokens, int columns) {
    const int count = tokens * ceil_div(columns, kChunk);
    auto* pairs = static_cast<ChunkPairs*>(buffer);
    auto* bytes = reinterpret_cast<ChunkBytes*>(pairs + count);
    return {pairs, bytes, reinterpret_cast<ChunkScales*>(bytes + count), tokens};
  }

  Quantized at(int chunk, int token) const {
    const int index = chunk * tokens + token;
    return {pairs + index, bytes + index, scales + index, tokens};
  }
};

enum class WeightRounding { none, f16, f16_nibbles };

// out = x @ weights.T + bias.
struct Product {
  const uint8_t* weights;
  int rows, columns, tokens;
  const float* bias;  // Or null.
  float floor;
  float* out;
  const int* places;  // Each token's row in `out`, or null if they are in order.
  // With integer activations:
  Quantized codes;
  bool wide;  // 16 bits, or else 8.
  // With float activations:
  const float* floats;
  WeightRounding weight_rounding;
  int span;
  bool half_total;
};

struct FormatKernels {
  const char* name;
  int block, block_bytes, file_block_bytes;
  // Where the format has a grid, this must come before any other call.
  int grid_bytes;
  void (*load_grid)(const int8_t* codes);
  // Lay out one panel from `count` rows as the file has them.
  void (*pack)(const uint8_t* rows, int count, int columns, uint8_t* panel);
  // One panel of a product. Null where the format cannot take such activations.
  void (*multiply_integers)(const Product&, int panel);
  void (*multiply_floats)(const Product&, int panel);
};

struct RowCall;

struct AttentionShape {
  int heads, kv_heads, head_size;
  float scale;
  int window;                    // 0 for none.
  const float* sinks = nullptr;  // For each head, its first peak and mass.
  const RowCall* cap = nullptr;  // A formula for each score. Only its integers and floats are set.

  int group() const { return heads / kv_heads; }
  int first_seen(int position) const {
    return window && position >= window ? position - window + 1 : 0;
  }
  // What one query takes from one tile: its mix of values, then its peak, mass and scale.
  int share_floats() const { return head_size + 16; }
};

// Queries that read one key/value head: query i is token i / group, and head i % group of them.
struct Queries {
  const AttentionShape* shape;
  uint8_t* const* pages;  // The sequence's, and after them one more that is only prefetched.
  size_t offset;          // Of this head's tile in a page.
  int kv_head;
  int start;  // The position of token 0.
  int first, count;
  const float* in;  // [token][head][head_size], as `out`.
  float* out;
};

struct AttentionKernels {
  size_t (*tile_bytes)(int head_size);  // Of one head.
  void (*store)(uint8_t* tile, int head_size, int slot, const float* key, const float* value,
                const Arithmetic&);
  void (*attend)(const Queries&, const Arithmetic&);
  // The same in two passes, so that threads can share one query's tiles: [query][tile][share].
  void (*share_tiles)(const Queries&, int first_tile, int end_tile, int tiles, float* shares,
                      const Arithmetic&);
  void (*join_tiles)(const float* shares, int count, const AttentionShape&, int head, float* out,
                     const Arithmetic&);
};

enum class CacheType { exact, f32, f16 };

// One sequence's tokens in a step, as a recurrence takes them.
struct Run {
  const float* inputs[3];
  float *y, *state;
  int tokens;
  bool is_new;  // Its state is not yet zero.
};

// The fields of graph/recurrence.py's classes.
struct Convolution {
  int channels, taps;
  bool silu;
  const float *weights = nullptr, *bias = nullptr;
};
struct ScanShape {
  int heads, key_heads, key_size, value_size;
  bool corrects, tiled;
  float epsilon, scale;
  const float* skip = nullptr;
};

// One token's share of a row operation.
struct RowCall {
  const float* inputs[kMaxRowInputs];  // Null after the last.
  int input_widths[kMaxRowInputs];
  float* y;
  int width;  // Of `y`.
  const int32_t* integers;
  int integer_count;
  const float* floats;
  const Arithmetic& arithmetic;
};

struct RowKernel {
  const char* name;
  void (*run)(const RowCall&);
};

// Three kinds of leaf, then the primitives of numerics/formula.py.
#define QDIFF_PRIMITIVES(X) \
  X(input)                  \
  X(vector) X(constant) X(add) X(sub) X(mul) X(div) X(min) X(max) X(neg) X(abs) X(sqrt) X(exp2)
#define QDIFF_ENUMERATOR(name) name,
enum class Primitive : int32_t { QDIFF_PRIMITIVES(QDIFF_ENUMERATOR) };

// As numerics/sampling.py has it.
struct Draw {
  float steepness;  // Negative for a greedy choice.
  uint32_t top_k;
  double top_p;
  float least;
  uint64_t random;
};

struct Candidate {
  float logit;
  int32_t id;
};

struct Kernels {
  const char* name;
  const FormatKernels* formats;
  int format_count;
  AttentionKernels attention[3];  // By CacheType.
  const RowKernel* rows;
  int row_count;

  // One token each.
  void (*quantize)(const float* x, int width, const Rounding&, Quantized y, const Arithmetic&);
  void (*round)(const float* x, int width, const Rounding&, float* y, const Arithmetic&);

  void (*convolve)(const Convolution&, const Run&, int first_channel, int end, const Arithmetic&);
  void (*scan)(const ScanShape&, const Run&, int head, const Arithmetic&);

  // A token, or -1 if a logit is not finite. With `allows_bans`, some may be minus infinity.
  // `scratch` holds `2 * count + 64` entries.
  int (*choose)(const float* logits, int count, const Draw&, bool allows_bans, Candidate* scratch);

  // Reads memory as fast as this instruction set can, for the benchmark's ceiling.
  uint32_t (*read)(const uint8_t* memory, size_t bytes);
};

}  // namespace qdiff
