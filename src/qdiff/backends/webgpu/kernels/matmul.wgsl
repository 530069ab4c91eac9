// y = x times the weights' rows, plus a bias, plus a residual. A thread holds `rows` x `tokens` sums.
//
// For a few tokens, `slices` threads share a row: each takes a chunk of 256 columns, and one adds
// the chunks in order. For many, a thread goes through its rows' chunks alone.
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
}
var<uniform> shape: Shape;
{% include "formats.wgsl" %}

var<storage, read> x: array<{{ "vec4u" if exact else "vec4f" }}>;
var<storage, read> bias: array<f32>;
var<storage, read> residual: array<f32>;
var<storage, read_write> y: array<f32>;

const LANES = {{ lanes }}u;
const SLICES = {{ slices }}u;
alias Sums = array<f32, {{ rows * tokens }}>;

{% if exact %}
fn dots(w: vec4u, bytes: vec4u) -> i32 {
    return dot4I8Packed(w.x, bytes.x) + dot4I8Packed(w.y, bytes.y)
        + dot4I8Packed(w.z, bytes.z) + dot4I8Packed(w.w, bytes.w);
}

fn accumulate(before: f32, w: Block, high: array<vec4u, 2>, low: array<vec4u, 2>, totals: vec4f) -> f32 {
    let first = 256 * dots(w.first, high[0]) + dots(w.first, low[0]);
    let second = 256 * dots(w.second, high[1]) + dots(w.second, low[1]);
    var sum = before;
    {% for integer, side, total in
        ([("first", "x", "z"), ("second", "y", "w")] if group == 16 else [("first + second", "x", "y")]) %}
    sum = add(sum, mul(f32({{ integer }}), mul(w.scales.{{ side }}, totals.x)));
    {% if minimums %}
    sum = sub(sum, mul(w.minimums.{{ side }}, totals.{{ total }}));
    {% endif %}
    {% endfor %}
    return sum;
}
{% endif %}

// Adds block `j` of a chunk to each of the thread's sums.
fn add_block(before: Sums, rows: array<Row, {{ rows }}>, token: u32, chunk: u32, j: u32) -> Sums {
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
        let at = ((token + {{ t }}u) * shape.blocks + 8u * chunk + j) * {{ 5 if exact else 8 }}u;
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

fn sum_chunk(rows: array<Row, {{ rows }}>, token: u32, chunk: u32) -> Sums {
    var sums = Sums();
    let count = min(8u, shape.blocks - min(shape.blocks, 8u * chunk));
    {% if unrolled %}
    if (count == 8u) {  // With no branch between them, a whole chunk's loads are in flight at once.
        {% for j in range(8) %}
        sums = add_block(sums, rows, token, chunk, {{ j }}u);
        {% endfor %}
        return sums;
    }
    {% endif %}
    for (var j = 0u; j < count; j++) { sums = add_block(sums, rows, token, chunk, j); }
    return sums;
}

fn store(token: u32, row: u32, total: f32) {
    if (row >= shape.rows) { return; }
    let at = token * shape.pitch + shape.first_row + row;
    var value = total;
    if (shape.has_bias != 0u) { value = add(value, flush(bias[shape.first_row + row])); }
    value = flush(value);
    if (shape.has_residual != 0u) { value = flush(add(value, residual[at])); }
    y[at] = value;
}

{% if slices > 1 %}
var<workgroup> chunk_sums: array<Sums, LANES * SLICES>;
{% endif %}

// Buffers have room for whole tiles of tokens, so the tokens need no check.
@compute @workgroup_size(LANES, SLICES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) thread: vec3u) {
    let token = group.x * {{ tokens }}u;
    let row = group.y * {{ rows }}u * LANES + thread.x;
    var rows: array<Row, {{ rows }}>;
    {% for r in range(rows) %}
    rows[{{ r }}] = find_row(min(row + {{ r }}u * LANES, shape.rows - 1u));
    {% endfor %}

    var totals = Sums();
    for (var chunk = 0u; 8u * chunk < shape.blocks; chunk += SLICES) {
        let sums = sum_chunk(rows, token, chunk + thread.y);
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
        store(token + {{ i // rows }}u, row + {{ i % rows }}u * LANES, totals[{{ i }}]);
        {% endfor %}
    }
}
