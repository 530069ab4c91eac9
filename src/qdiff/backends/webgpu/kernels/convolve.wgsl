// A causal convolution. A thread takes one channel through one sequence's tokens.
// The state is the last inputs, [oldest first][channel].
{% include "arithmetic.wgsl" %}
{% include "places.wgsl" %}

struct Shape { channels: u32 }
var<uniform> shape: Shape;
var<storage, read> x: array<f32>;
var<storage, read> weights: array<f32>;
{% if has_bias %}
var<storage, read> bias: array<f32>;
{% endif %}
var<storage, read_write> y: array<f32>;
var<storage, read_write> cache: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let channel = id.x;
    if (channel >= shape.channels) { return; }
    let first = first_token(id.y);
    let state = state_of(first) * {{ taps - 1 }}u * shape.channels + channel;
    {% for i in range(taps) %}
    let w{{ i }} = flush(weights[{{ i }}u * shape.channels + channel]);
    {% if not loop.last %}
    var x{{ i }} = select(cache[state + {{ i }}u * shape.channels], 0f, position_of(first) == 0u);
    {% endif %}
    {% endfor %}

    let end = first + tokens_left(first);
    for (var token = first; token < end; token++) {
        let x{{ taps - 1 }} = x[token * shape.channels + channel];
        var sum = mul(x0, w0);
        {% for i in range(1, taps) %}
        sum = add(sum, mul(x{{ i }}, w{{ i }}));
        x{{ i - 1 }} = x{{ i }};
        {% endfor %}
        {% if has_bias %}
        sum = add(sum, flush(bias[channel]));
        {% endif %}
        y[token * shape.channels + channel] = flush({{ "silu(sum)" if silu else "sum" }});
    }
    {% for i in range(taps - 1) %}
    cache[state + {{ i }}u * shape.channels] = x{{ i }};
    {% endfor %}
}
