// `recurrence.scan_step` for each token of a sequence. A workgroup keeps `columns` of one head's
// state in registers. In the pool they lie as [vector][thread].
{% set vectors, threads, shared_sums = range(key_size // 32), 8 * columns, ["predictions", "reads"] %}
{% include "arithmetic.wgsl" %}
{% include "places.wgsl" %}
{% include "scan_lanes.wgsl" %}

struct Shape {
    heads: u32,
    key_heads: u32,
    value_size: u32,
    x_pitch: u32,
    gates_pitch: u32,
    tiled: u32,
    scale: f32,
}
var<uniform> shape: Shape;
var<storage, read> x: array<f32>;
var<storage, read> keys: array<vec4f>;  // From scan_keys.wgsl, with the queries.
var<storage, read> decays: array<f32>;
var<storage, read> betas: array<f32>;
{% if has_skip %}
var<storage, read> skip: array<f32>;
{% endif %}
var<storage, read_write> y: array<f32>;
var<storage, read_write> cache: array<vec4f>;

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = group.y;
    let key_head = select(head / (shape.heads / shape.key_heads), head % shape.key_heads, shape.tiled != 0u);
    let width = shape.heads * shape.value_size;
    let first_column = head * shape.value_size + group.x * {{ columns }}u;
    let column = first_column + thread / 8u;
    let first = first_token(group.z);
    let state = (state_of(first) * width + first_column) * (KEY_SIZE / 4u) + thread;
    {% for j in vectors %}
    var s{{ j }} = select(cache[state + {{ j * threads }}u], vec4f(), position_of(first) == 0u);
    {% endfor %}

    let end = first + tokens_left(first);
    for (var token = first; token < end; token++) {
        let query = (token * 2u * shape.key_heads + key_head) * KEY_SIZE / 4u + thread % 8u;
        let key = query + shape.key_heads * KEY_SIZE / 4u;
        let value = x[token * shape.x_pitch + 2u * shape.key_heads * KEY_SIZE + column];
        let decay = vec4(decays[token * shape.gates_pitch + head]);
        var predicted = 0f;
        {% for j in vectors %}
        let k{{ j }} = keys[key + {{ 8 * j }}u];
        s{{ j }} = mul4(s{{ j }}, decay);
        {% if corrects %}
        predicted = add_in_order(predicted, mul4(s{{ j }}, k{{ j }}));
        {% endif %}
        {% endfor %}
        {% if corrects %}
        let news = sub(value, total_of_predictions(thread, predicted));
        {% else %}
        let news = value;
        workgroupBarrier();
        {% endif %}
        let update = vec4(flush(mul(betas[token * shape.gates_pitch + head], news)));
        var sum = 0f;
        {% for j in vectors %}
        s{{ j }} = flush4(add4(s{{ j }}, mul4(k{{ j }}, update)));
        sum = add_in_order(sum, mul4(s{{ j }}, keys[query + {{ 8 * j }}u]));
        {% endfor %}
        sum = mul(total_of_reads(thread, sum), shape.scale);
        {% if has_skip %}
        sum = add(sum, mul(flush(skip[head]), value));
        {% endif %}
        if (thread % 8u == 0u) { y[token * width + column] = flush(sum); }
    }
    {% for j in vectors %}
    cache[state + {{ j * threads }}u] = s{{ j }};
    {% endfor %}
}
