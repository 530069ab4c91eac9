// How attention's kernels share the cache and join their results.
//
// A layer's cache is [page][head] tiles of 64 positions. A tile holds the keys [vector of a key][64],
// the values [64][size], and under `exact`, where both are 16-bit codes, their 2 x 64 scales.

const TILE = {{ TILE }}u;
const SIZE = {{ head_size }}u;
const PER_WORD = {{ 2 if exact else 1 }}u;
const PLANE = TILE * SIZE / PER_WORD;  // The words of a tile's keys, or of its values.
const TILE_WORDS = 2u * PLANE + {{ "2u * TILE" if exact else "0u" }};
// A query is its codes, then its scale. A part is a mix of values, then its peak and its mass.
const RECORD = SIZE + 4u;

fn first_seen(position: u32, window: u32) -> u32 { return position + 1u - min(position + 1u, window); }

// 2 to a whole power that is at most 0.
fn shrink(exponent: f32) -> f32 {
    return flush(power_of_two(i32(max(exponent, -127f))));
}
