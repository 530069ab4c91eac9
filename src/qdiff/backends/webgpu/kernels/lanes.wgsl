// For kernels in which 64 threads hold 256 neighbouring values, four each.

var<storage, read_write> fault: u32;
var<workgroup> folded: array<vec4f, 64>;

fn require_finite(bits: u32) {
    {% if exact %}
    if (bits >= INFINITE) { fault = 1u; }
    {% endif %}
}

// The sum of the 256 values, folded by halves. Each level here does two of the definition's.
fn fold(lane: u32, values: vec4f) -> f32 {
    folded[lane] = values;
    workgroupBarrier();
    for (var quarter = 16u; quarter > 0u; quarter /= 4u) {
        if (lane < quarter) {
            let even = add4(folded[lane], folded[lane + 2u * quarter]);
            folded[lane] = add4(even, add4(folded[lane + quarter], folded[lane + 3u * quarter]));
        }
        workgroupBarrier();
    }
    let last = folded[0];
    return add(add(last.x, last.z), add(last.y, last.w));
}

{% macro four_of(vectors, first, indices) %}
vec4({% for part in "xyzw" %}{{ vectors }}[{{ first }} + {{ indices }}.{{ part }} / 4u][{{ indices }}.{{ part }} % 4u], {% endfor %})
{%- endmacro %}

// Rotates the values from `4 * at` of a token's head, which starts at `x[head]`. Only the first
// `turned` values of a head turn.
{% macro rotation(x) %}
fn rotate_{{ x }}(head: u32, at: u32, token: u32) -> vec4f {
    let own = {{ x }}[head + at];
    if (4u * at >= {{ turned }}u) { return own; }
    let row = token * {{ angles_pitch // 4 }}u;
    {% if turned % 8 %}
    // The halves do not start on whole vectors.
    let half = {{ turned // 2 }}u;
    let i = min(4u * at + vec4(0u, 1u, 2u, 3u), vec4(2u * half));
    {% if pairing == "neighbours" %}
    let pair = i / 2u;
    let other = vec4(-own.y, own.x, -own.w, own.z);
    {% else %}
    let pair = i % half;
    let across = (i + half) % (2u * half);
    let partner = {{ four_of(x, "head", "across") }};
    let other = select(partner, -partner, i < vec4(half));
    {% endif %}
    let later = min(pair, vec4(half - 1u)) + half;
    let cosines = {{ four_of("angles", "row", "pair") }};
    let sines = {{ four_of("angles", "row", "later") }};
    {% elif pairing == "neighbours" %}
    let c = angles[row + at / 2u];
    let s = angles[row + {{ turned // 8 }}u + at / 2u];
    let cosines = select(c.xxyy, c.zzww, at % 2u == 1u);
    let sines = select(s.xxyy, s.zzww, at % 2u == 1u);
    let other = vec4(-own.y, own.x, -own.w, own.z);
    {% else %}
    let middle = {{ turned // 8 }}u;
    let cosines = angles[row + at % middle];
    let sines = angles[row + middle + at % middle];
    let partner = {{ x }}[head + (at + middle) % (2u * middle)];
    let other = select(partner, -partner, at < middle);
    {% endif %}
    let result = flush4(add4(mul4(own, cosines), mul4(other, sines)));
    return {{ "select(own, result, i < vec4(2u * half))" if turned % 8 else "result" }};
}
{% endmacro %}
{% for x in rotated %}
{{ rotation(x) }}
{% endfor %}
