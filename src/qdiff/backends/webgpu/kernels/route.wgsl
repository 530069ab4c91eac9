// A mixture's router, a workgroup for each token. An expert's rank is the count of those that beat
// it, so no step waits for the choice before it.
{% include "arithmetic.wgsl" %}

struct Shape { x_pitch: u32, pitch: u32 }
var<uniform> shape: Shape;
var<storage, read> x: array<f32>;
var<storage, read> scales: array<f32>;
{% if has_bias %}
var<storage, read> bias: array<f32>;
{% endif %}
var<storage, read_write> y: array<f32>;
var<storage, read_write> fault: u32;

const EXPERTS = {{ experts }}u;
const USED = {{ used }}u;
const GROUPS = {{ groups }}u;
const THREADS = {{ threads }}u;
const NEVER = -0x7fffffff - 1;

var<workgroup> top: atomic<i32>;
var<workgroup> odds: array<f32, EXPERTS>;
var<workgroup> merits: array<i32, EXPERTS>;
var<workgroup> group_merits: array<i32, GROUPS>;
var<workgroup> chosen: array<u32, USED>;

// Integers that compare as the floats do, and that give even a NaN one rank.
fn ordered(value: f32) -> i32 {
    return select(i32(magnitude(value)), -i32(magnitude(value)), bitcast<i32>(value) < 0);
}
fn float_of(key: i32) -> f32 { return bitcast<f32>(u32(abs(key)) | (bitcast<u32>(key) & SIGN)); }

{% for list, count in [("merits", "EXPERTS"), ("group_merits", "GROUPS")] %}
fn rank_in_{{ list }}(own: u32) -> u32 {
    let merit = {{ list }}[own];
    var rank = 0u;
    for (var i = 0u; i < {{ count }}; i++) {
        rank += u32({{ list }}[i] > merit) + (u32({{ list }}[i] == merit) & u32(i < own));
    }
    return rank;
}
{% endfor %}

fn keep_best_groups(lane: u32) {
    let size = EXPERTS / GROUPS;
    if (lane < GROUPS) {
        var best = vec2(NEVER);
        for (var i = lane * size; i < (lane + 1u) * size; i++) {
            best = max(best, vec2(merits[i], min(merits[i], best.x)));
        }
        group_merits[lane] = {{ "ordered(add(float_of(best.x), float_of(best.y)))" if leaders == 2 else "best.x" }};
    }
    workgroupBarrier();
    for (var i = lane; i < EXPERTS; i += THREADS) {
        if (rank_in_group_merits(i / size) >= {{ groups_used }}u) { merits[i] = NEVER; }
    }
    workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let logits = group.x * shape.x_pitch;
    if (lane == 0u) { atomicStore(&top, NEVER); }
    workgroupBarrier();
    for (var i = lane; i < EXPERTS; i += THREADS) {
        {% if exact %}
        if (magnitude(x[logits + i]) >= INFINITE) { fault = 1u; }
        {% endif %}
        atomicMax(&top, ordered(x[logits + i]));
    }
    workgroupBarrier();
    for (var i = lane; i < EXPERTS; i += THREADS) {
        {% if scoring == "sigmoid" %}
        odds[i] = sigmoid(x[logits + i]);
        merits[i] = ordered({{ "add(odds[i], flush(bias[i]))" if has_bias else "odds[i]" }});
        {% else %}
        odds[i] = two_to(mul(sub(x[logits + i], float_of(atomicLoad(&top))), LOG2_E));
        merits[i] = ordered(x[logits + i]);
        {% endif %}
    }
    workgroupBarrier();
    {% if groups > 1 %}
    keep_best_groups(lane);
    {% endif %}
    for (var i = lane; i < EXPERTS; i += THREADS) {
        let rank = rank_in_merits(i);
        if (rank < USED) { chosen[rank] = i; }
    }
    workgroupBarrier();
    if (lane >= USED) { return; }

    let expert = chosen[lane];
    var weight = odds[expert];
    {% if normalizes or scoring == "softmax" %}
    var total = 0f;
    for (var i = 0u; i < {{ "USED" if normalizes else "EXPERTS" }}; i++) {
        total = add(total, odds[{{ "chosen[i]" if normalizes else "i" }}]);
    }
    weight = divide(weight, total);
    {% endif %}
    y[group.x * shape.pitch + lane] = f32(expert);
    y[group.x * shape.pitch + USED + lane] = flush(mul(weight, flush(scales[expert])));
}
