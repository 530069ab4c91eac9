// Attention for eight queries of one run of tokens that share a head of keys and values. A workgroup
// goes through their tiles in order or, when `split`, takes one tile. The op "join" of rows.wgsl
// ends the work.
//
// Under `exact` codes multiply as 32-bit integers, which costs what four byte products would.
{% include "arithmetic.wgsl" %}
{% include "places.wgsl" %}
{% include "tiles.wgsl" %}
{% set depth = (head_size + 63) // 64 %}
{% set steps = 8 if unrolled else 1 %}

struct Shape { heads: u32, kv_heads: u32, window: u32 }
alias Code = {{ "i32" if exact else "f32" }};
alias Codes = vec4<Code>;

var<uniform> shape: Shape;
var<storage, read> queries: array<Codes>;
var<storage, read_write> parts: array<f32>;
{% if has_sinks %}
var<storage, read> sinks: array<f32>;
{% endif %}
var<storage, read> cache: array<u32>;
var<storage, read> cache_vectors: array<vec4u>;  // The same buffer.

const QUERIES = {{ QUERIES }}u;
{% if head_size <= 256 %}
var<workgroup> held_queries: array<Codes, QUERIES * SIZE / 4u>;
fn hold_query(lane: u32, first: u32) {
    for (var i = lane % 8u; i < SIZE / 4u; i += 8u) {
        held_queries[lane / 8u * SIZE / 4u + i] = queries[first + i];
    }
}
fn query_at(query: u32, i: u32) -> Codes { return held_queries[query * SIZE / 4u + i]; }
{% else %}
// Such heads would not fit the 16 KiB of workgroup memory that every device has.
var<workgroup> query_places: array<u32, QUERIES>;
fn hold_query(lane: u32, first: u32) {
    if (lane % 8u == 0u) { query_places[lane / 8u] = first; }
}
fn query_at(query: u32, i: u32) -> Codes { return queries[query_places[query] + i]; }
{% endif %}
// The next two are [key][query], and the others [query] or [query][thread of that query].
var<workgroup> products: array<Codes, TILE * QUERIES / 4u>;
var<workgroup> weights: array<Code, TILE * QUERIES>;
var<workgroup> olds: array<f32, QUERIES>;
var<workgroup> freshes: array<f32, QUERIES>;
var<workgroup> peaks: array<f32, 64>;
var<workgroup> tops: array<f32, 64>;
var<workgroup> masses: array<Code, 64>;
var<workgroup> trials: array<Code, 64>;

// Queries are numbered by token, then by head. This is one's place among all tokens' heads.
fn record_of(query: u32, kv_head: u32) -> u32 {
    let sharers = shape.heads / shape.kv_heads;
    return query / sharers * shape.heads + kv_head * sharers + query % sharers;
}

// A thread per key: its product with each query.
fn score(tile: u32, key: u32) {
    var sums = array<Codes, 2>();
    for (var i = 0u; i < SIZE / 8u; i += {{ 4 if unrolled else 1 }}u) {
        {% for step in range(4 if unrolled else 1) %}
        {
            let eighth = i + {{ step }}u;
            {% if exact %}
            let pairs = bitcast<vec4i>(cache_vectors[tile / 4u + eighth * TILE + key]);
            let first = (pairs.xxyy << vec4(16u, 0u, 16u, 0u)) >> vec4(16u);
            let second = (pairs.zzww << vec4(16u, 0u, 16u, 0u)) >> vec4(16u);
            {% else %}
            let first = bitcast<vec4f>(cache_vectors[tile / 4u + 2u * eighth * TILE + key]);
            let second = bitcast<vec4f>(cache_vectors[tile / 4u + (2u * eighth + 1u) * TILE + key]);
            {% endif %}
            {% for q in range(QUERIES) %}
            sums[{{ q // 4 }}][{{ q % 4 }}] += dot(first, query_at({{ q }}u, 2u * eighth))
                + dot(second, query_at({{ q }}u, 2u * eighth + 1u));
            {% endfor %}
        }
        {% endfor %}
    }
    products[2u * key] = sums[0];
    products[2u * key + 1u] = sums[1];
}

{% macro gather(shared_values, by) %}
{% for i in range(7) %}{{ by }}({% endfor %}{{ shared_values }}[leader]
{%- for i in range(1, 8) %}, {{ shared_values }}[leader + {{ i }}u]){% endfor %}
{% endmacro %}
fn plus(a: Code, b: Code) -> Code { return a + b; }

fn capped(a0: f32) -> f32 { {{ cap or "return a0;" }} }

struct Softmax { peak: f32, mass: f32, scale: f32 }

// Eight threads per query, eight keys each: the tile's weights for the keys in [seen, end).
fn soften(tile: u32, lane: u32, scale: f32, seen: u32, end: u32) -> Softmax {
    let query = lane / 8u;
    let leader = lane & ~7u;
    var highest = LOWEST;
    {% for i in range(8) %}
    let key{{ i }} = lane % 8u + {{ 8 * i }}u;
    let sees{{ i }} = key{{ i }} >= seen && key{{ i }} < end;
    let score{{ i }} = capped(mul(
        f32(products[2u * key{{ i }} + query / 4u][query % 4u]),
        {{ "mul(scale, bitcast<f32>(cache[tile + 2u * PLANE + key%d]))" % i if exact else "scale" }},
    ));
    highest = max(highest, select(LOWEST, score{{ i }}, sees{{ i }}));
    {% endfor %}
    peaks[lane] = highest;
    workgroupBarrier();

    let peak = ceil({{ gather("peaks", "max") }});
    var mass = Code();
    var top = 0f;
    {% for i in range(8) %}
    let odds{{ i }} = select(0f, two_to(sub(score{{ i }}, peak)), sees{{ i }});
    {% if exact %}
    mass += i32(round(mul(odds{{ i }}, 0x1p24f)));
    let value_scale{{ i }} = bitcast<f32>(cache[tile + 2u * PLANE + TILE + key{{ i }}]);
    let weight{{ i }} = select(0f, mul(odds{{ i }}, value_scale{{ i }}), sees{{ i }});
    top = max(top, weight{{ i }});
    {% else %}
    mass += odds{{ i }};
    weights[key{{ i }} * QUERIES + query] = odds{{ i }};
    {% endif %}
    {% endfor %}
    masses[lane] = mass;
    tops[lane] = top;
    workgroupBarrier();
    mass = {{ gather("masses", "plus") }};

    {% if exact %}
    top = {{ gather("tops", "max") }};
    let trial_factor = factor_for(top, 0x1p-48f);
    var trial = 0;
    {% for i in range(8) %}
    trial += i32(round(mul(weight{{ i }}, trial_factor)));
    {% endfor %}
    trials[lane] = trial;
    workgroupBarrier();

    let bound = mul(top, max(1f, mul(f32({{ gather("trials", "plus") }}), 0x1p-16f)));
    let factor = factor_for(bound, 0x1p-48f);
    {% for i in range(8) %}
    weights[key{{ i }} * QUERIES + query] = i32(round(mul(weight{{ i }}, factor)));
    {% endfor %}
    return Softmax(peak, mul(f32(mass), 0x1p-24f), scale_for(bound, 0x1p-48f));
    {% else %}
    return Softmax(peak, mass, 1f);
    {% endif %}
}

fn value_at(tile: u32, index: u32) -> Code {
    let word = cache[tile + PLANE + index / PER_WORD];
    {% if exact %}
    return bitcast<i32>(word << (16u - index % 2u * 16u)) >> 16u;
    {% else %}
    return bitcast<f32>(word);
    {% endif %}
}

{% macro four(shared_values, at) %}
vec4({% for i in range(4) %}{{ shared_values }}[{{ at }} + {{ i }}u], {% endfor %})
{%- endmacro %}

// A thread per 64th value: the weighted sum over the first `keys` keys, for each query.
fn blend(tile: u32, lane: u32, keys: u32) -> array<Codes, {{ 2 * depth }}> {
    var sums = array<Codes, {{ 2 * depth }}>();
    for (var i = 0u; i < keys; i += {{ steps }}u) {
        {% for step in range(steps) %}
        {
            let key = i + {{ step }}u;
            let first = {{ four("weights", "key * QUERIES") }};
            let second = {{ four("weights", "key * QUERIES + 4u") }};
            // Past `keys` the weights are zero, but the cache may hold an old NaN.
            let row = min(key, keys - 1u) * SIZE;
            {% for d in range(depth) %}
            let value{{ d }} = value_at(tile, row + min(lane + {{ 64 * d }}u, SIZE - 1u));
            sums[{{ 2 * d }}] += first * value{{ d }};
            sums[{{ 2 * d + 1 }}] += second * value{{ d }};
            {% endfor %}
        }
        {% endfor %}
    }
    return sums;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let sharers = shape.heads / shape.kv_heads;
    let kv_head = group.y;
    let groups = (now.longest * sharers + QUERIES - 1u) / QUERIES;  // For each run.
    let run = run_of(group.x / groups);
    let first_query = run.x * sharers + group.x % groups * QUERIES;
    let last_query = min(first_query + QUERIES, (run.x + run.y) * sharers) - 1u;
    if (first_query > last_query) { return; }
    let query = min(first_query + lane / 8u, last_query);
    let record = record_of(query, kv_head);
    hold_query(lane, record * RECORD / 4u);
    let scale = bitcast<f32>(queries[(record * RECORD + SIZE) / 4u].x);
    let position = position_of(query / sharers);
    let end = position_of(last_query / sharers) + 1u;
    workgroupBarrier();

    var key = first_seen(position_of(first_query / sharers), shape.window) / TILE * TILE;
    var stop = end;
    if (now.split != 0u) {
        key += group.z * TILE;
        stop = min(end, key + TILE);
    }
    // A tile that a query does not see has the lowest peak and no weight, so it changes nothing.
    var peak = LOWEST;
    var mass = 0f;
    {% if has_sinks %}
    if (group.z == 0u) {  // `exact.sink_states`, which come before the first tile.
        let sink = mul(flush(sinks[record % shape.heads]), LOG2_E);
        peak = ceil(sink);
        mass = two_to(sub(sink, peak));
    }
    {% endif %}
    var mixed = array<vec4f, {{ 2 * depth }}>();
    for (; key < stop; key += TILE) {
        let tile = (page_of(run.x, key) * shape.kv_heads + kv_head) * TILE_WORDS;
        score(tile, lane);
        workgroupBarrier();

        let seen = max(first_seen(position, shape.window), key) - key;
        let softmax = soften(tile, lane, scale, seen, max(position + 1u, key) - key);
        let highest = max(peak, softmax.peak);
        let old = shrink(sub(peak, highest));
        let fresh = shrink(sub(softmax.peak, highest));
        peak = highest;
        mass = add(mul(mass, old), mul(softmax.mass, fresh));
        if (lane % 8u == 0u) {
            olds[lane / 8u] = old;
            freshes[lane / 8u] = mul(softmax.scale, fresh);
        }
        workgroupBarrier();

        let sums = blend(tile, lane, min(TILE, end - key));
        {% for i in range(2 * depth) %}
        mixed[{{ i }}] = add4(
            mul4(mixed[{{ i }}], {{ four("olds", "%du" % (i % 2 * 4)) }}),
            mul4(vec4f(sums[{{ i }}]), {{ four("freshes", "%du" % (i % 2 * 4)) }}),
        );
        {% endfor %}
    }

    let earlier = group.z * now.tokens * shape.heads;
    if (lane % 8u == 0u && first_query + lane / 8u <= last_query) {
        parts[(earlier + record) * RECORD + SIZE] = peak;
        parts[(earlier + record) * RECORD + SIZE + 1u] = mass;
    }
    {% for q in range(QUERIES) %}
    if (first_query + {{ q }}u <= last_query) {
        let part = (earlier + record_of(first_query + {{ q }}u, kv_head)) * RECORD;
        {% for d in range(depth) %}
        if (lane + {{ 64 * d }}u < SIZE) { parts[part + lane + {{ 64 * d }}u] = mixed[{{ 2 * d + q // 4 }}][{{ q % 4 }}]; }
        {% endfor %}
    }
    {% endfor %}
}
