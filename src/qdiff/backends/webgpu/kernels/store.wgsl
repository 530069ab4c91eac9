// Attention's first kernel. A workgroup takes one head of a token's queries, keys or values,
// rotates and rounds it, and stores it where attend.wgsl reads it.
{% include "arithmetic.wgsl" %}
{% include "lanes.wgsl" %}
{% include "places.wgsl" %}
{% include "tiles.wgsl" %}

struct Shape { heads: u32, kv_heads: u32, scale: f32 }

var<uniform> shape: Shape;
var<storage, read> q: array<vec4f>;
var<storage, read> k: array<vec4f>;
var<storage, read> v: array<vec4f>;
{% if rotated %}
var<storage, read> angles: array<vec4f>;
{% endif %}
var<storage, read_write> queries: array<vec4u>;
var<storage, read_write> cache: array<u32>;

const SPANS = (SIZE + 255u) / 256u;  // The vectors that each thread holds.
var<workgroup> peak: atomic<u32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    // Along x: the queries that share a head of keys and values, then its key, then its value.
    let sharers = shape.heads / shape.kv_heads;
    let is_query = group.x < sharers;
    let is_key = group.x == sharers;
    let token = group.z;
    let kv_head = token * shape.kv_heads + group.y;
    let head = select(kv_head, kv_head * sharers + group.x, is_query);
    let first = head * SIZE / 4u;

    var values = array<vec4f, SPANS>();
    for (var i = 0u; i < SPANS && 64u * i + lane < SIZE / 4u; i++) {
        let at = 64u * i + lane;
        {% for x in "qk" %}
        if (is_{{ "query" if x == "q" else "key" }}) {
            values[i] = {{ ("rotate_%s(first, at, token)" if rotated else "%s[first + at]") % x }};
        } else
        {% endfor %}
        {
            values[i] = v[first + at];
        }
    }

    {% if exact %}
    if (lane == 0u) { atomicStore(&peak, 0u); }  // Old lavapipe does not clear shared memory.
    workgroupBarrier();
    var squares = vec4f();
    for (var i = 0u; i < SPANS; i++) {
        atomicMax(&peak, largest(magnitude4(values[i])));
        squares = add4(squares, mul4(values[i], values[i]));
    }
    let length = square_root(fold(lane, squares));
    let by_length = select(0u, magnitude(mul(length, 91f / 128f)), is_query || is_key);
    let bound = bitcast<f32>(max(atomicLoad(&peak), by_length));
    require_finite(magnitude(bound));
    let factor = factor_for(bound, FLOOR);
    let scale = scale_for(bound, FLOOR);
    {% else %}
    let scale = 1f;
    {% endif %}

    let position = position_of(token);
    let tile = (page_of(token, position) * shape.kv_heads + group.y) * TILE_WORDS;
    let slot = position % TILE;
    for (var i = 0u; i < SPANS && 64u * i + lane < SIZE / 4u; i++) {
        let at = 64u * i + lane;
        {% if exact %}
        let codes = bitcast<vec4u>(vec4i(round(mul4(values[i], vec4(factor)))));
        let words = (codes.xz & vec2(0xffffu)) | (codes.yw << vec2(16u));
        {% else %}
        let codes = bitcast<vec4u>(values[i]);
        let words = codes;
        {% endif %}
        if (is_query) {
            queries[head * RECORD / 4u + at] = codes;
        } else {
            let word = 4u * at / PER_WORD;
            let of_key = (word / 4u * TILE + slot) * 4u + word % 4u;
            let place = tile + select(PLANE + slot * SIZE / PER_WORD + word, of_key, is_key);
            {% for i in range(2 if exact else 4) %}
            cache[place + {{ i }}u] = words[{{ i }}];
            {% endfor %}
        }
    }
    if (lane != 0u) { return; }
    if (is_query) {
        queries[(head * RECORD + SIZE) / 4u] = vec4(bitcast<u32>(mul(scale, mul(shape.scale, LOG2_E))));
        return;
    }
    {% if exact %}
    cache[tile + 2u * PLANE + select(TILE, 0u, is_key) + slot] = bitcast<u32>(scale);
    {% endif %}
}
