// y = x times the weights' rows, plus a bias, plus a residual, for each of a few matrices. A workgroup
// takes `tokens` by SPAN rows of one matrix, in the way of the file matmul_{{ kernel }}.wgsl.
//
// If `routed`, the tokens are slots of one expert, and the rows are that expert's.
{% set reads_routes = tokens == 1 %}
{% include "arithmetic.wgsl" %}

struct Shape {
    blocks: u32,  // Of 32 columns.
    is_narrow: u32,  // Whether x has only the wanted tokens.
    {% for n in range(matrices | length) %}
    tile_vectors_{{ n }}: u32,
    body_vectors_{{ n }}: u32,
    rows_{{ n }}: u32,       // In this buffer of weights.
    first_row_{{ n }}: u32,  // Where they start in the matrix.
    pitch_{{ n }}: u32,
    has_bias_{{ n }}: u32,
    {% endfor %}
    has_residual: u32,
    {% if routed %}
    experts: u32,
    used: u32,
    routes_pitch: u32,
    sharers: u32,  // The slots that read one row of x.
    {% endif %}
}
var<uniform> shape: Shape;
var<storage, read> x: array<{{ "vec4u" if exact else "vec4f" }}>;

const LANES = {{ lanes }}u;
const SLICES = {{ slices }}u;
const THREADS = LANES * SLICES;
const SPAN = {{ rows }}u * LANES;
const TOKENS = {{ tokens }}u;

// What a workgroup does. Rows count within a buffer of weights, and wrap around if before it.
struct Share {
    tile: u32,  // Of tokens.
    row: u32,
    origin: u32,  // The matrix's row that is the first column of the result.
}

// A tile's tokens come first, and NONE fills the rest.
{% if routed %}
{% include "slots.wgsl" %}
{% if reads_routes %}
fn token_of(share: Share, t: u32) -> u32 { return share.tile; }
{% else %}
var<storage, read> sorted: array<u32>;
fn token_of(share: Share, t: u32) -> u32 { return sorted[share.tile * TILE_WORDS + 1u + t]; }
{% endif %}
{% else %}
const NONE = 0xffffffffu;
fn token_of(share: Share, t: u32) -> u32 {
    let token = share.tile * TOKENS + t;
    return select(NONE, token, token < select(now.tokens, now.wanted, shape.is_narrow != 0u));
}
{% endif %}

// A token's first block in x.
fn place_of(token: u32) -> u32 {
    return select(token{{ " / shape.sharers" if routed else "" }}, 0u, token == NONE) * shape.blocks;
}

// Signed bytes, four to a word, and for each half its scale and its minimum.
struct Block { first: vec4u, second: vec4u, scales: vec2f, minimums: vec2f }

{% if exact %}
// A block of activations, as rows.wgsl rounds it.
struct Rounded { high_first: vec4u, high_second: vec4u, low_first: vec4u, low_second: vec4u, totals: vec4u }

// In this order each product adds to the sum before it, which GPUs do in one instruction.
fn add_dots(sum: i32, w: vec4u, bytes: vec4u) -> i32 {
    return sum + dot4I8Packed(w.x, bytes.x) + dot4I8Packed(w.y, bytes.y)
        + dot4I8Packed(w.z, bytes.z) + dot4I8Packed(w.w, bytes.w);
}
{% endif %}

{% for matrix in matrices %}
{% set n, is_first = loop.index0, loop.first %}
{% filter numbered(n) %}
{% include "matrix.wgsl" %}
{% include "matmul_%s.wgsl" % kernel %}
{% endfilter %}
{% endfor %}

@compute @workgroup_size(LANES, SLICES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) thread: vec3u) {
    var row = group.y * SPAN;
    {% if routed %}
    let expert = {{ "expert_of(group.x)" if reads_routes else "sorted[group.x * TILE_WORDS]" }};
    let origin = expert * shape.pitch_0;
    row += origin;
    if (expert == NONE || row + SPAN <= shape.first_row_0 || row >= shape.first_row_0 + shape.rows_0) { return; }
    multiply_0(Share(group.x, row - shape.first_row_0, origin), thread.x, thread.y);
    {% else %}
    {% for n in range(matrices | length) %}
    if (row < shape.rows_{{ n }}) {
        multiply_{{ n }}(Share(group.x, row, 0u), thread.x, thread.y);
        return;
    }
    row -= (shape.rows_{{ n }} + SPAN - 1u) / SPAN * SPAN;
    {% endfor %}
    {% endif %}
}
