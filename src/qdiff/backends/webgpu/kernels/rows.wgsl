// The operations on one token's row. A workgroup makes 256 values of a run: the row, or a head.
// With `quantized` it also rounds them to the blocks that matmul.wgsl reads.
{% include "arithmetic.wgsl" %}
{% include "lanes.wgsl" %}

struct Shape {
    pitch: u32,  // In values, as `run` is.
    run: u32,
    {% if op == "norm" %}
    epsilon: f32,
    {% elif op == "gather" %}
    columns: u32,
    split: u32,
    x_pitch: u32,
    x1_pitch: u32,
    {% elif op == "combine" %}
    used: u32,
    routes_pitch: u32,
    gate_pitch: u32,
    {% elif op == "join" %}
    window: u32,
    {% endif %}
}
var<uniform> shape: Shape;
var<storage, read> x: array<vec4f>;

// Each `compute` gives a token's values from `4 * at` in the run that starts at `x[first]`.
{% if op == "norm" %}
var<storage, read> weight: array<vec4f>;

fn compute(token: u32, first: u32, at: u32, lane: u32) -> vec4f {
    // Every workgroup of a run repeats this sum, which is quicker than waiting for one of them.
    var sums = vec4f();
    let length = shape.run / 4u;
    for (var i = lane; i < length; i += 256u) {
        {% for k in range(0, 256, 64) %}
        let x{{ k }} = select(vec4f(), x[first + min(i + {{ k }}u, length - 1u)], i + {{ k }}u < length);
        sums = add4(sums, mul4(x{{ k }}, x{{ k }}));
        {% endfor %}
    }
    let mean = divide(fold(lane, sums), f32(shape.run));
    require_finite(magnitude(mean));
    let inverse = divide(1f, square_root(add(mean, shape.epsilon)));
    return mul4(mul4(x[first + at], vec4(inverse)), flush4(weight[at]));
}
{% elif op == "rope" %}
var<storage, read> angles: array<vec4f>;

fn compute(token: u32, first: u32, at: u32, lane: u32) -> vec4f {
    return rotate_x(first, at, token);
}
{% elif op == "pointwise" %}
{% for k in range(1, arguments) %}
var<storage, read> x{{ k }}: array<vec4f>;
{% endfor %}

fn formula({% for k in range(arguments) %}a{{ k }}: f32, {% endfor %}) -> f32 { {{ formula }} }

fn compute(token: u32, first: u32, at: u32, lane: u32) -> vec4f {
    let a0 = x[first + at];
    {% for k in range(1, arguments) %}
    let a{{ k }} = {{ ("x%d[first + at]" if k < inputs else "flush4(x%d[at])") % k }};
    {% endfor %}
    return vec4(
        {% for part in "xyzw" %}
        formula({% for k in range(arguments) %}a{{ k }}.{{ part }}, {% endfor %}),
        {% endfor %}
    );
}
{% elif op == "join" %}
{% include "places.wgsl" %}
{% include "tiles.wgsl" %}

// Joins attention's parts, [tile][token][head], in order. Unless `split`, there is one.
fn compute(token: u32, first: u32, at: u32, lane: u32) -> vec4f {
    let stride = now.tokens * (shape.pitch / SIZE) * RECORD / 4u;
    var part = (first + at) * 4u / SIZE * RECORD / 4u;
    var peak = LOWEST;
    var mass = 0f;
    var mixed = vec4f();
    let tiles = position_of(token) / TILE - first_seen(position_of(token), shape.window) / TILE + 1u;
    for (var i = select(1u, tiles, now.split != 0u); i > 0u; i--) {
        let totals = x[part + SIZE / 4u];
        let highest = max(peak, totals.x);
        let old = shrink(sub(peak, highest));
        let fresh = shrink(sub(totals.x, highest));
        peak = highest;
        mass = add(mul(mass, old), mul(totals.y, fresh));
        mixed = add4(mul4(mixed, vec4(old)), mul4(x[part + at % (SIZE / 4u)], vec4(fresh)));
        part += stride;
    }
    return mul4(mixed, vec4(divide(1f, mass)));
}
{% elif op == "gather" %}
{% if inputs == 2 %}
var<storage, read> x1: array<vec4f>;
{% endif %}
var<storage, read> columns: array<f32>;

fn pick(token: u32, index: u32) -> f32 {
    if (index >= shape.columns || columns[index] < 0f) { return 0f; }
    let at = u32(columns[index]);
    {% if inputs == 2 %}
    if (at >= shape.split) {
        let place = token * shape.x1_pitch + at - shape.split;
        return x1[place / 4u][place % 4u];
    }
    {% endif %}
    return x[(token * shape.x_pitch + at) / 4u][at % 4u];
}

fn compute(token: u32, first: u32, at: u32, lane: u32) -> vec4f {
    return vec4({% for i in range(4) %}pick(token, 4u * at + {{ i }}u), {% endfor %});
}
{% elif op == "combine" %}
var<storage, read> routes: array<f32>;
{% if inputs > 2 %}
var<storage, read> always: array<vec4f>;  // The shared expert's result.
{% endif %}
{% if inputs > 3 %}
var<storage, read> gate: array<f32>;
{% endif %}

fn compute(token: u32, first: u32, at: u32, lane: u32) -> vec4f {
    var total = vec4f();
    for (var slot = 0u; slot < shape.used; slot++) {
        let weight = routes[token * shape.routes_pitch + shape.used + slot];
        total = add4(total, mul4(vec4(weight), x[first * shape.used + slot * shape.pitch / 4u + at]));
    }
    {% if inputs == 3 %}
    total = add4(total, always[first + at]);
    {% elif inputs == 4 %}
    total = add4(total, mul4(always[first + at], vec4(sigmoid(gate[token * shape.gate_pitch]))));
    {% endif %}
    return total;
}
{% elif op == "last" %}
{% include "places.wgsl" %}

fn compute(token: u32, first: u32, at: u32, lane: u32) -> vec4f {
    return x[wanted_token(token) * shape.pitch / 4u + at];
}
{% else %}
fn compute(token: u32, first: u32, at: u32, lane: u32) -> vec4f {
    {% if op == "half" %}
    return to_half4(x[first + at]);
    {% else %}
    return x[first + at];
    {% endif %}
}
{% endif %}

var<storage, read_write> y: array<vec4f>;
{% if quantized %}
// A block is five vectors: 32 high bytes, 32 low bytes, and the scale with three scaled sums.
var<storage, read_write> blocks: array<u32>;
var<workgroup> peaks: array<u32, 64>;
var<workgroup> sums: array<i32, 64>;

fn pack(bytes: vec4i) -> u32 {
    return dot(bitcast<vec4u>(bytes) & vec4(255u), vec4(1u, 1u << 8u, 1u << 16u, 1u << 24u));
}

// Eight threads share a block.
fn quantize(values: vec4f, index: u32, lane: u32, inside: bool) {
    let leader = lane & ~7u;
    peaks[lane] = largest(magnitude4(values));
    workgroupBarrier();
    var bound = 0u;
    for (var i = 0u; i < 8u; i++) { bound = max(bound, peaks[leader + i]); }
    let codes = vec4i(round(mul4(values, vec4(factor_for(bitcast<f32>(bound), FLOOR)))));
    sums[lane] = codes.x + codes.y + codes.z + codes.w;
    workgroupBarrier();
    if (!inside) { return; }

    let block = index / 8u * 20u;
    blocks[block + lane % 8u] = pack((codes + 128) >> vec4(8u));
    blocks[block + 8u + lane % 8u] = pack(codes);
    if (lane == leader) {
        require_finite(bound);
        var halves = vec2i();
        for (var i = 0u; i < 4u; i++) { halves += vec2(sums[lane + i], sums[lane + 4u + i]); }
        let scale = scale_for(bitcast<f32>(bound), FLOOR);
        let totals = bitcast<vec4u>(mul4(vec4f(vec4(1, halves.x + halves.y, halves)), vec4(scale)));
        {% for i in range(4) %}
        blocks[block + {{ 16 + i }}u] = totals[{{ i }}];
        {% endfor %}
    }
}
{% endif %}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let token = group.z;
    let first = (token * shape.pitch + group.y * shape.run) / 4u;
    let at = group.x * 64u + lane;
    let inside = at < shape.run / 4u;
    let values = flush4(compute(token, first, select(0u, at, inside), lane));
    if (inside) { y[first + at] = values; }
    {% if quantized %}
    quantize(values, first + at, lane, inside);
    {% endif %}
}
