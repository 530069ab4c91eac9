// Unsigned integers of 64 bits, which WGSL lacks. The low word comes first.
alias Wide = vec2u;
const ONE = Wide(1u, 0u);

fn is_zero(a: Wide) -> bool { return (a.x | a.y) == 0u; }
fn less(a: Wide, b: Wide) -> bool { return a.y < b.y || (a.y == b.y && a.x < b.x); }
fn plus(a: Wide, b: Wide) -> Wide { return a + b + Wide(0u, u32(a.x + b.x < a.x)); }
fn minus(a: Wide, b: Wide) -> Wide { return a - b - Wide(0u, u32(a.x < b.x)); }

fn leading_zeros(a: Wide) -> u32 {
    return select(countLeadingZeros(a.y), 32u + countLeadingZeros(a.x), a.y == 0u);
}

// By fewer than 64 bits.
fn raised(a: Wide, bits: u32) -> Wide {
    let n = bits % 32u;
    let moved = Wide(a.x << n, (a.y << n) | ((a.x >> 1u) >> (31u - n)));
    return select(moved, Wide(0u, moved.x), bits >= 32u);
}
fn lowered(a: Wide, bits: u32) -> Wide {
    let n = bits % 32u;
    let moved = Wide((a.x >> n) | ((a.y << 1u) << (31u - n)), a.y >> n);
    return select(moved, Wide(moved.y, 0u), bits >= 32u);
}

// Of a whole number.
fn widened(x: f32) -> Wide {
    let high = floor(x * 0x1p-32f);
    return Wide(u32(x - high * 0x1p32f), u32(high));
}

fn word_product(a: u32, b: u32) -> Wide {
    let parts = vec4(a & 0xffffu, a >> 16u, b & 0xffffu, b >> 16u);
    let crossed = plus(Wide(parts.x * parts.w, 0u), Wide(parts.y * parts.z, 0u));
    return plus(parts.xy * parts.zw, raised(crossed, 16u));
}

struct Product { low: Wide, high: Wide }

fn product(a: Wide, b: Wide) -> Product {
    let first = word_product(a.x, b.x);
    let second = plus(word_product(a.x, b.y), Wide(first.y, 0u));
    let third = plus(word_product(a.y, b.x), Wide(second.x, 0u));
    let carried = plus(Wide(second.y, 0u), Wide(third.y, 0u));
    return Product(Wide(first.x, third.x), plus(word_product(a.y, b.y), carried));
}

// `ceil(count * share)` as float64 computes it, for a count from 1 to under 2^53, and the bits of a
// share between 0 and 1.
fn share_of(count: Wide, share: Wide) -> Wide {
    let zeros = leading_zeros(count);
    let whole = product(raised(count, zeros), raised(share, 11u) | Wide(0u, SIGN));
    let dropped = 10u + (whole.high.y >> 31u);
    let kept = lowered(whole.high, dropped);
    let breaks_tie = (kept.x & 1u) | u32(!is_zero(whole.low));
    let goes_up = (whole.high.x << (32u - dropped)) + breaks_tie > SIGN;
    let fraction_bits = 1022u + zeros - dropped - (share.y >> 20u);
    return plus(lowered(select(minus(kept, ONE), kept, goes_up), min(fraction_bits, 63u)), ONE);
}
