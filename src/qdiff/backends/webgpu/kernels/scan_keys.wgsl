// A scan's first kernel. It lays out each head of the queries and keys as [vector][lane], and for
// the delta rule scales it to unit length.
{% set vectors, threads, shared_sums = range(key_size // 32), 64, ["squares"] %}
{% include "arithmetic.wgsl" %}
{% include "scan_lanes.wgsl" %}

struct Shape { key_heads: u32, x_pitch: u32, epsilon: f32 }
var<uniform> shape: Shape;
var<storage, read> x: array<f32>;
var<storage, read_write> keys: array<vec4f>;
var<storage, read_write> fault: u32;

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = (group.x * {{ threads }}u + thread) / 8u;
    let first = group.y * shape.x_pitch + min(head, 2u * shape.key_heads - 1u) * KEY_SIZE + thread % 8u;
    {% for j in vectors %}
    var x{{ j }} = vec4({% for i in range(4) %}x[first + {{ 32 * j + 8 * i }}u], {% endfor %});
    {% endfor %}
    {% if corrects %}
    var sum = 0f;
    {% for j in vectors %}
    sum = add_in_order(sum, mul4(x{{ j }}, x{{ j }}));
    {% endfor %}
    sum = total_of_squares(thread, sum);
    {% if exact %}
    if (magnitude(sum) >= INFINITE) { fault = 1u; }
    {% endif %}
    let inverse = divide(1f, square_root(add(sum, shape.epsilon)));
    {% for j in vectors %}
    x{{ j }} = flush4(mul4(x{{ j }}, vec4(inverse)));
    {% endfor %}
    {% endif %}
    if (head >= 2u * shape.key_heads) { return; }
    let at = (group.y * 2u * shape.key_heads + head) * KEY_SIZE / 4u + thread % 8u;
    {% for j in vectors %}
    keys[at + {{ 8 * j }}u] = x{{ j }};
    {% endfor %}
}
