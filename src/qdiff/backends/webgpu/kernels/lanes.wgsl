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

// Rotates the values from `4 * at` of the head that starts at `x[head]`, by `angles[row]`.
{% macro rotation(x) %}
fn rotate_{{ x }}(head: u32, at: u32, size: u32, row: u32) -> vec4f {
    let own = {{ x }}[head + at];
    let middle = size / 8u;
    {% if pairing == "neighbours" %}
    let c = angles[row + at / 2u];
    let s = angles[row + middle + at / 2u];
    let cosines = select(c.xxyy, c.zzww, at % 2u == 1u);
    let sines = select(s.xxyy, s.zzww, at % 2u == 1u);
    let other = vec4(-own.y, own.x, -own.w, own.z);
    {% else %}
    let cosines = angles[row + at % middle];
    let sines = angles[row + middle + at % middle];
    let partner = {{ x }}[head + (at + middle) % (2u * middle)];
    let other = select(partner, -partner, at < middle);
    {% endif %}
    return flush4(add4(mul4(own, cosines), mul4(other, sines)));
}
{% endmacro %}
{% for x in rotated %}
{{ rotation(x) }}
{% endfor %}
