// What every kernel starts with. These files are Jinja templates; see device.py.
//
// WGSL promises little about floats: a compiler may fuse, reorder and approximate. Under `exact`
// each operation goes through the functions below, which leave it no such room.

struct Step {
    zero: u32,    // Always 0, which the compiler cannot know.
    tokens: u32,
    wanted: u32,
    split: u32,   // Whether each of attention's tiles has workgroups of its own.
    longest: u32, // The tokens in the longest run.
    wanted_at: u32,  // Where these lists start in `tables`; see places.wgsl.
    runs_at: u32,
    firsts_at: u32,
}
var<uniform> now: Step;

const SIGN = 0x80000000u;
const INFINITE = 0x7f800000u;
const LOWEST = -3.4028234e38f;  // Stands for minus infinity, which fast math assumes away.
const LOG2_E = {{ LOG2_E }}f;

fn magnitude(x: f32) -> u32 { return bitcast<u32>(x) & ~SIGN; }
fn magnitude4(x: vec4f) -> vec4u { return bitcast<vec4u>(x) & vec4(~SIGN); }
fn largest(x: vec4u) -> u32 { return max(max(x.x, x.y), max(x.z, x.w)); }
fn power_of_two(exponent: i32) -> f32 { return bitcast<f32>((exponent + 127) << 23u); }

// A float that has been through an integer operation can be neither fused nor simplified.
{% for n, float, bits in [("", "f32", "u32"), ("4", "vec4f", "vec4u")] %}
fn held{{ n }}(x: {{ float }}) -> {{ float }} {
    {% if exact %}
    return bitcast<{{ float }}>(bitcast<{{ bits }}>(x) | {{ bits }}(now.zero));
    {% else %}
    return x;
    {% endif %}
}
fn add{{ n }}(a: {{ float }}, b: {{ float }}) -> {{ float }} { return held{{ n }}(a + b); }
fn sub{{ n }}(a: {{ float }}, b: {{ float }}) -> {{ float }} { return held{{ n }}(a - b); }
fn mul{{ n }}(a: {{ float }}, b: {{ float }}) -> {{ float }} { return held{{ n }}(a * b); }
{% endfor %}

// By its bits, since `unpack2x16float` may flush a subnormal half.
fn from_half(bits: u32) -> f32 {
    let size = bits & 0x7fffu;
    let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
    let subnormal = bitcast<u32>(f32(size) * 0x1p-24f);
    return bitcast<f32>(select(normal, subnormal, size < 0x400u) | ((bits & 0x8000u) << 16u));
}

// Rounds to the nearest half. A compiler may drop `pack2x16float` followed by its inverse.
fn to_half4(x: vec4f) -> vec4f {
    let size = magnitude4(x);
    let normal = (size + 0xfffu + ((size >> vec4(13u)) & vec4(1u))) & vec4(~0x1fffu);
    let subnormal = bitcast<vec4u>(round(abs(x) * 0x1p24f) * 0x1p-24f);
    var bits = select(normal, subnormal, size < vec4(0x38800000u));
    bits = select(bits, max(size, vec4(INFINITE)), size >= vec4(0x477ff000u));
    return bitcast<vec4f>(bits | (bitcast<vec4u>(x) & vec4(SIGN)));
}

{% if exact %}
const LIMIT = {{ LIMIT }}f;
const FLOOR = {{ FLOOR }}f;

fn flush(x: f32) -> f32 { return select(x, 0f, magnitude(x) < magnitude(FLOOR)); }
fn flush4(x: vec4f) -> vec4f { return select(x, vec4f(), magnitude4(x) < vec4(magnitude(FLOOR))); }

fn significand(x: f32) -> u32 { return (bitcast<u32>(x) & 0x7fffffu) | 0x800000u; }

// `a / b`, correctly rounded, for a positive `b` and a quotient in the normal range. The device's
// own division gives a first guess, and the remainder corrects it by up to 32 last places.
fn divide(a: f32, b: f32) -> f32 {
    let divisor = significand(b);
    let smaller = u32(significand(a) < divisor);
    let dividend = significand(a) << smaller;
    let guess = u32(f32(dividend) * 0x1p23f / f32(divisor));
    let remainder = (dividend << 23u) - guess * divisor;  // Small, so its low 32 bits are enough.
    let quotient = guess + (2u * remainder + 65u * divisor) / (2u * divisor) - 32u;
    let exponent = (magnitude(a) >> 23u) - (magnitude(b) >> 23u) + 126u - smaller;
    let bits = ((exponent << 23u) + quotient) | (bitcast<u32>(a) & SIGN);
    return select(bitcast<f32>(bits), a, magnitude(a) == 0u || magnitude(a) >= INFINITE);
}

// The correctly rounded square root, likewise. The root is nearest once -root < remainder <= root.
fn square_root(x: f32) -> f32 {
    let exponent = magnitude(x) >> 23u;
    let square = significand(x) << (~exponent & 1u);
    var root = i32(sqrt(f32(square) * 0x1p23f));
    var remainder = bitcast<i32>((square << 23u) - u32(root) * u32(root));
    while (remainder > root || remainder <= -root) {
        let nudge = select(-1, 1, remainder > root);
        remainder -= 2 * nudge * root + 1;
        root += nudge;
    }
    let bits = (((exponent + 125u) >> 1u) << 23u) + u32(root);
    return select(bitcast<f32>(bits), x, exponent == 0u || exponent == 255u);
}

fn two_to(power: f32) -> f32 {
    let x = clamp(power, -64f, 64f);
    let whole = held(round(x));
    let fraction = sub(x, whole);
    var value = {{ EXP2[-1] }}f;
    {% for coefficient in EXP2[-2::-1] %}
    value = add(mul(value, fraction), {{ coefficient }}f);
    {% endfor %}
    return mul(value, power_of_two(i32(whole)));
}

// What rounds values up to `bound` to integers, and the scale that undoes it.
fn factor_for(bound: f32, least: f32) -> f32 {
    return select(0f, divide(LIMIT, max(bound, least)), bound >= least);
}
fn scale_for(bound: f32, least: f32) -> f32 {
    return select(0f, divide(bound, LIMIT), bound >= least);
}
{% else %}
fn flush(x: f32) -> f32 { return x; }
fn flush4(x: vec4f) -> vec4f { return x; }
fn divide(a: f32, b: f32) -> f32 { return a / b; }
fn square_root(x: f32) -> f32 { return sqrt(x); }
fn two_to(power: f32) -> f32 { return exp2(min(power, 126f)); }
{% endif %}

// As numerics/activations.py has them.
fn sigmoid(x: f32) -> f32 { return divide(1f, add(1f, two_to(-mul(x, LOG2_E)))); }
fn silu(x: f32) -> f32 { return divide(x, add(1f, two_to(-mul(x, LOG2_E)))); }
