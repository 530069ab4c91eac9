// y = x times the weights' rows, plus a bias, plus a residual. A thread holds `rows` x `tokens` sums.
//
// For a few tokens, `slices` threads share a row: each takes a chunk of 256 columns, and one adds
// the chunks in order. For many, a thread goes through its rows' chunks alone.
//
// If `routed`, the tokens are slots of one expert, and the rows are that expert's.
{% set reads_routes = tokens == 1 %}
{% include "arithmetic.wgsl" %}

struct Shape {
    tile_vectors: u32,
    body_vectors: u32,
    blocks: u32,     // Of 32 columns.
    rows: u32,       // In this buffer of weights.
    first_row: u32,  // Where they start in the matrix.
    pitch: u32,
    has_bias: u32,
    has_residual: u32,
    {% if routed %}
    experts: u32,
    used: u32,
    routes_pitch: u32,
    sharers: u32,  // The slots that read one row of x.
    {% endif %}
}
var<uniform> shape: Shape;
{% include "formats.wgsl" %}

var<storage, read> x: array<{{ "vec4u" if exact else "vec4f" }}>;
var<storage, read> bias: array<f32>;
var<storage, read> residual: array<f32>;
var<storage, read_write> y: array<f32>;

{% if routed %}
{% include "slots.wgsl" %}
{% if not reads_routes %}
var<storage, read> sorted: array<u32>;
{% endif %}
{% endif %}

const LANES = {{ lanes }}u;
const SLICES = {{ slices }}u;
alias Sums = array<f32, {{ rows * tokens }}>;
alias Places = array<u32, {{ tokens }}>;  // Each token's first block in x.

{% if exact %}
fn dots(w: vec4u, bytes: vec4u) -> i32 {
    return dot4I8Packed(w.x, bytes.x) + dot4I8Packed(w.y, bytes.y)
        + dot4I8Packed(w.z, bytes.z) + dot4I8Packed(w.w, bytes.w);
}

fn accumulate(before: f32, w: Block, high: array<vec4u, 2>, low: array<vec4u, 2>, totals: vec4f) -> f32 {
    {% if group == 16 %}
    let first = 256 * dots(w.first, high[0]) + dots(w.first, low[0]);
    let second = 256 * dots(w.second, high[1]) + dots(w.second, low[1]);
    {% else %}
    let both = 256 * (dots(w.first, high[0]) + dots(w.second, high[1]))
        + dots(w.first, low[0]) + dots(w.second, low[1]);
    {% endif %}
    var sum = before;
    {% for integer, side, total in
        ([("first", "x", "z"), ("second", "y", "w")] if group == 16 else [("both", "x", "y")]) %}
    sum = add(sum, mul(f32({{ integer }}), mul(w.scales.{{ side }}, totals.x)));
    {% if minimums %}
    sum = sub(sum, mul(w.minimums.{{ side }}, totals.{{ total }}));
    {% endif %}
    {% endfor %}
    return sum;
}
{% endif %}

// Adds block `j` of a chunk to each of the thread's sums.
fn add_block(before: Sums, rows: array<Row, {{ rows }}>, places: Places, chunk: u32, j: u32) -> Sums {
    var sums = before;
    {% for r in range(rows) %}
    {% if exact %}
    {% for part in range(parts) %}
    let w{{ r }}_{{ part }} = unpack(rows[{{ r }}], chunk, j, {{ part }}u);
    {% endfor %}
    {% else %}
    let w{{ r }} = decode(rows[{{ r }}], chunk, j);
    {% endif %}
    {% endfor %}
    {% for t in range(tokens) %}
    {
        let at = (places[{{ t }}] + 8u * chunk + j) * {{ 5 if exact else 8 }}u;
        {% if exact %}
        let high = array(x[at], x[at + 1u]);
        let low = array(x[at + 2u], x[at + 3u]);
        let totals = bitcast<vec4f>(x[at + 4u]);
        {% for r in range(rows) %}
        {% for part in range(parts) %}
        sums[{{ t * rows + r }}] = accumulate(sums[{{ t * rows + r }}], w{{ r }}_{{ part }}, high, low, totals);
        {% endfor %}
        {% endfor %}
        {% else %}
        {% for i in range(8) %}
        let x{{ i }} = x[at + {{ i }}u];
        {% for r in range(rows) %}
        sums[{{ t * rows + r }}] += dot(w{{ r }}[{{ i }}], x{{ i }});
        {% endfor %}
        {% endfor %}
        {% endif %}
    }
    {% endfor %}
    return sums;
}

fn sum_chunk(rows: array<Row, {{ rows }}>, places: Places, chunk: u32) -> Sums {
    var sums = Sums();
    let count = min(8u, shape.blocks - min(shape.blocks, 8u * chunk));
    {% if unrolled %}
    if (count == 8u) {  // With no branch between them, a whole chunk's loads are in flight at once.
        {% for j in range(8) %}
        sums = add_block(sums, rows, places, chunk, {{ j }}u);
        {% endfor %}
        return sums;
    }
    {% endif %}
    for (var j = 0u; j < count; j++) { sums = add_block(sums, rows, places, chunk, j); }
    return sums;
}

// `row` counts within this buffer of weights, and the token's result starts at the row `origin`.
fn store(token: u32, origin: u32, row: u32, total: f32) {
    let column = shape.first_row + row - origin;
    if (row >= shape.rows{{ " || column >= shape.pitch || token == NONE" if routed else "" }}) { return; }
    let at = token * shape.pitch + column;
    var value = total;
    if (shape.has_bias != 0u) { value = add(value, flush(bias[shape.first_row + row])); }
    value = flush(value);
    if (shape.has_residual != 0u) { value = flush(add(value, residual[at])); }
    y[at] = value;
}

{% if slices > 1 %}
var<workgroup> chunk_sums: array<Sums, LANES * SLICES>;
{% endif %}

@compute @workgroup_size(LANES, SLICES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) thread: vec3u) {
    let span = {{ rows }}u * LANES;
    {% if routed %}
    let expert = {{ "expert_of(group.x)" if reads_routes else "sorted[group.x * TILE_WORDS]" }};
    let origin = expert * shape.pitch;
    let first = origin + group.y * span;
    if (expert == NONE || first + span <= shape.first_row || first >= shape.first_row + shape.rows) { return; }
    let row = first - shape.first_row + thread.x;  // It wraps around, if in an earlier buffer.
    {% else %}
    let origin = 0u;
    let row = group.y * span + thread.x;
    {% endif %}
    var places: Places;
    {% for t in range(tokens) %}
    {% if routed %}
    let token{{ t }} = {{ "group.x" if reads_routes else "sorted[group.x * TILE_WORDS + %du]" % (t + 1) }};
    places[{{ t }}] = select(token{{ t }} / shape.sharers, 0u, token{{ t }} == NONE) * shape.blocks;
    {% else %}
    let token{{ t }} = group.x * {{ tokens }}u + {{ t }}u;  // Buffers have room for whole tiles.
    places[{{ t }}] = token{{ t }} * shape.blocks;
    {% endif %}
    {% endfor %}
    var rows: array<Row, {{ rows }}>;
    {% for r in range(rows) %}
    rows[{{ r }}] = find_row(min(row + {{ r }}u * LANES, shape.rows - 1u));
    {% endfor %}

    var totals = Sums();
    for (var chunk = 0u; 8u * chunk < shape.blocks; chunk += SLICES) {
        let sums = sum_chunk(rows, places, chunk + thread.y);
        {% if slices > 1 %}
        chunk_sums[thread.y * LANES + thread.x] = sums;
        workgroupBarrier();
        if (thread.y == 0u) {
            {% for slice in range(slices) %}
            {% for i in range(rows * tokens) %}
            totals[{{ i }}] = add(totals[{{ i }}], chunk_sums[{{ slice }}u * LANES + thread.x][{{ i }}]);
            {% endfor %}
            {% endfor %}
        }
        workgroupBarrier();
        {% else %}
        {% for i in range(rows * tokens) %}
        totals[{{ i }}] = add(totals[{{ i }}], sums[{{ i }}]);
        {% endfor %}
        {% endif %}
    }
    if (thread.y == 0u) {
        {% for i in range(rows * tokens) %}
        store(token{{ i // rows }}, origin, row + {{ i % rows }}u * LANES, totals[{{ i }}]);
        {% endfor %}
    }
}
