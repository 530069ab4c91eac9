// Reads 32 packed weights. layout.py cuts each block of the file into a body of whole vectors and
// a head of the few bytes left, and interleaves the rows of a tile so that loads coalesce.

var<storage, read> packed: array<vec4u>;

const ROW_TILE = {{ ROW_TILE }}u;

struct Row { first_body: u32, first_head: u32, head_word: u32 }

fn find_row(row: u32) -> Row {
    let tile = {{ grid_bytes // 16 }}u + row / ROW_TILE * shape.tile_vectors_{{ n }};
    return Row(tile + row % ROW_TILE, tile + shape.body_vectors_{{ n }} + row % ROW_TILE / 4u, row % 4u);
}
fn body(row: Row, i: u32) -> vec4u { return packed[row.first_body + i * ROW_TILE]; }
fn head(row: Row, i: u32) -> u32 {  // The i-th 16 bits.
    return (packed[row.first_head + i / 2u * (ROW_TILE / 4u)][row.head_word] >> (i % 2u * 16u)) & 0xffffu;
}

{% if format not in ("F32", "F16", "BF16") %}
fn field(bytes: vec4u, shift: u32, mask: u32) -> vec4u {
    return (bytes >> vec4(shift)) & vec4(mask * 0x01010101u);
}
fn centre(bytes: vec4u, zero: u32) -> vec4u {
    return (bytes + (128u - zero) * 0x01010101u) ^ vec4(0x80808080u);
}
fn both_bytes(pair: u32, mask: u32) -> vec2i { return vec2i(vec2(pair, pair >> 8u) & vec2(mask)); }
fn scaled(d: u32, by: vec2i) -> vec2f {
    return vec2(mul(from_half(d), f32(by.x)), mul(from_half(d), f32(by.y)));
}
// Sixteen bits, each moved to the fifth bit of a byte.
fn fifth_bits(bits: u32) -> vec4u {
    return (((vec4(bits) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u)) * 0x02040810u) & vec4(0x10101010u);
}
{% if format.startswith("IQ4") %}
fn levels(nibbles: vec4u) -> vec4u {
    var bytes = vec4u();
    {% for shift in (0, 8, 16, 24) %}
    {
        let n = nibbles >> vec4({{ shift }}u);
        let odd = (n & vec4(4u)) != vec4u();
        let low = select(vec4({{ IQ4_WORDS[0] }}u), vec4({{ IQ4_WORDS[1] }}u), odd);
        let high = select(vec4({{ IQ4_WORDS[2] }}u), vec4({{ IQ4_WORDS[3] }}u), odd);
        let word = select(low, high, (n & vec4(8u)) != vec4u());
        bytes |= ((word >> ((n & vec4(3u)) * 8u)) & vec4(255u)) << vec4({{ shift }}u);
    }
    {% endfor %}
    return bytes;
}
{% elif format.endswith("FP4") %}
// The values of E2M1, doubled: 0, 1, 2, 3, 4, 6, 8 and 12, with a sign in the fourth bit.
fn levels(nibbles: vec4u) -> vec4u {
    let large = field(nibbles, 2u, 1u) * 3u;
    let above = nibbles & large;  // How far a value is past the fifth.
    let sizes = field(nibbles, 0u, 7u) + above + (above & (above << vec4(1u)) & vec4(0x02020202u));
    let ones = field(nibbles, 3u, 1u);
    return centre((sizes ^ (ones * 15u)) + 0x10101010u - ones * 15u, 16u);
}
{% elif format == "TQ1_0" %}
// Digit `place`, in base 3, of bytes that count 256ths, less one.
fn trits(bytes: vec4u, place: vec4u) -> vec4u {
    let power = select((vec4(0x1b090301u) >> (place % 4u * 8u)) & vec4(255u), vec4(81u), place == vec4(4u));
    let even = (((bytes & vec4(0xff00ffu)) * power) & vec4(0xff00ffu)) * 3u;
    let odd = ((((bytes >> vec4(8u)) & vec4(0xff00ffu)) * power) & vec4(0xff00ffu)) * 3u;
    return centre(((even >> vec4(8u)) & vec4(0x30003u)) | (odd & vec4(0x3000300u)), 1u);
}
{% endif %}

{% if grid_bytes %}
{% include "grid_formats.wgsl" %}
{% else %}
// Weights `32 * j` onwards of a chunk of 256. Only WIDE has a second part.
fn unpack(row: Row, chunk: u32, j: u32, part: u32) -> Block {
    let n = 8u * chunk + j;
    var b: Block;
    {% if format == "WIDE" %}
    b.first = body(row, 4u * n + 2u * part);
    b.second = body(row, 4u * n + 2u * part + 1u);
    b.scales = vec2(mul(bitcast<f32>(head(row, n) << 16u), select(256f, 1f, part == 1u)));
    {% elif format == "Q8_0" %}
    b.first = body(row, 2u * n);
    b.second = body(row, 2u * n + 1u);
    b.scales = vec2(from_half(head(row, n)));
    {% elif format in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS") %}
    let nibbles = body(row, n);
    b.first = field(nibbles, 0u, 15u);
    b.second = field(nibbles, 4u, 15u);
    {% if format == "IQ4_XS" %}
    let low = (head(row, 4u * chunk + 2u + j / 4u) >> (j % 4u * 4u)) & 15u;
    let high = (head(row, 4u * chunk + 1u) >> (2u * j)) & 3u;
    b.scales = scaled(head(row, 4u * chunk), vec2(i32(low | (high << 4u)) - 32));
    {% else %}
    let at = {{ head_bytes // 2 }}u * n;
    b.scales = vec2(from_half(head(row, at)));
    {% endif %}
    {% if format.startswith("Q5") %}
    b.first |= fifth_bits(head(row, at + {{ head_bytes // 2 - 2 }}u));
    b.second |= fifth_bits(head(row, at + {{ head_bytes // 2 - 1 }}u));
    {% endif %}
    {% if format.startswith("IQ4") %}
    b.first = levels(b.first);
    b.second = levels(b.second);
    {% elif minimums %}
    b.minimums = vec2(from_half(head(row, at + 1u) ^ 0x8000u));
    {% else %}
    b.first = centre(b.first, {{ 8 if format == "Q4_0" else 16 }}u);
    b.second = centre(b.second, {{ 8 if format == "Q4_0" else 16 }}u);
    {% endif %}
    {% elif format == "Q2_K" %}
    let at = 5u * chunk;
    let pair = body(row, at)[j / 2u] >> (j % 2u * 16u);
    b.first = field(body(row, at + 1u + j / 4u * 2u), j % 4u * 2u, 3u);
    b.second = field(body(row, at + 2u + j / 4u * 2u), j % 4u * 2u, 3u);
    b.scales = scaled(head(row, 2u * chunk), both_bytes(pair, 15u));
    b.minimums = scaled(head(row, 2u * chunk + 1u), both_bytes(pair >> 4u, 15u));
    {% elif format == "Q3_K" %}
    {% for side in ("first", "second") %}
    {
        let at = 6u * chunk + {{ loop.index0 }}u;
        let low = field(body(row, at + 2u + j / 4u * 2u), j % 4u * 2u, 3u);
        b.{{ side }} = centre(low | (field(body(row, at), j, 1u) << vec4(2u)), 4u);
    }
    {% endfor %}
    let low = both_bytes(head(row, 7u * chunk + j % 4u) >> (j / 4u * 4u), 15u);
    let high = both_bytes(head(row, 7u * chunk + 4u + j % 2u) >> (j / 2u * 2u), 3u);
    b.scales = scaled(head(row, 7u * chunk + 6u), low + 16 * high - 32);
    {% elif format in ("Q4_K", "Q5_K") %}
    let at = {{ 9 if format == "Q4_K" else 11 }}u * chunk;
    {% for side in ("first", "second") %}
    b.{{ side }} = field(
        body(row, at + {{ loop.index + (0 if format == "Q4_K" else 2) }}u + j / 2u * 2u), j % 2u * 4u, 15u
    );
    {% if format == "Q5_K" %}
    b.{{ side }} |= field(body(row, at + {{ loop.index }}u), j, 1u) << vec4(4u);
    {% endif %}
    {% endfor %}
    let top = body(row, at);
    let bytes = top.yzw >> vec3(j % 4u * 8u);
    let later = (vec2(bytes.z, bytes.z >> 4u) & vec2(15u)) | ((bytes.xy >> vec2(2u)) & vec2(48u));
    let six_bits = vec2i(select(bytes.xy & vec2(63u), later, j >= 4u));
    b.scales = scaled(top.x, six_bits.xx);
    b.minimums = scaled(top.x >> 16u, six_bits.yy);
    {% elif format == "Q6_K" %}
    {% for side in ("first", "second") %}
    {
        let at = 13u * chunk + {{ loop.index0 }}u;
        let low = field(body(row, at + j / 4u * 4u + j % 2u * 2u), (j & 2u) * 2u, 15u);
        let high = field(body(row, at + 8u + j / 4u * 2u), j % 4u * 2u, 3u);
        b.{{ side }} = centre(low | (high << vec4(4u)), 32u);
    }
    {% endfor %}
    let pair = body(row, 13u * chunk + 12u)[j / 2u] >> (j % 2u * 16u);
    b.scales = scaled(head(row, chunk), (both_bytes(pair, 255u) ^ vec2(128)) - 128);
    {% elif format == "MXFP4" %}
    let nibbles = body(row, n);
    b.first = levels(field(nibbles, 0u, 15u));
    b.second = levels(field(nibbles, 4u, 15u));
    let exponent = (head(row, n / 2u) >> (n % 2u * 8u)) & 255u;
    let scale = bitcast<f32>((max(exponent, 1u) - 1u) << 23u);
    b.scales = vec2(select(scale, 0f, scale < {{ SCALE_FLOOR }}f));
    {% elif format == "NVFP4" %}
    let nibbles = body(row, n);
    b.first = levels((nibbles.xyxy >> vec4(0u, 0u, 4u, 4u)) & vec4(0x0f0f0f0fu));
    b.second = levels((nibbles.zwzw >> vec4(0u, 0u, 4u, 4u)) & vec4(0x0f0f0f0fu));
    // E4M3's bits are those of a half that is 256 times smaller. ggml reads its NaN as zero.
    let bytes = vec2u(both_bytes(head(row, n), 255u));
    let halves = (select(bytes, vec2u(), bytes == vec2(127u)) & vec2(127u)) << vec2(7u);
    b.scales = vec2(from_half(halves.x), from_half(halves.y)) * 128f;
    {% elif format == "TQ2_0" %}
    b.first = centre(field(body(row, 4u * chunk + j / 4u * 2u), j % 4u * 2u, 3u), 1u);
    b.second = centre(field(body(row, 4u * chunk + j / 4u * 2u + 1u), j % 4u * 2u, 3u), 1u);
    b.scales = vec2(from_half(head(row, chunk)));
    {% elif format == "TQ1_0" %}
    // Five digits of 32 bytes, then five of 16 bytes, then four of 4 bytes.
    let wide = j < 5u;
    let place = vec4(select(2u * (j % 5u), j, wide));
    let last = vec4(head(row, 3u * chunk) | (head(row, 3u * chunk + 1u) << 16u));
    b.first = trits(body(row, 3u * chunk + select(2u, 0u, wide)), place);
    b.second = trits(
        select(body(row, 3u * chunk + select(2u, 1u, wide)), last, j == 7u),
        select(place + u32(!wide), vec4(0u, 1u, 2u, 3u), j == 7u),
    );
    b.scales = vec2(from_half(head(row, 3u * chunk + 2u)));
    {% endif %}
    return b;
}
{% endif %}

fn signed_bytes(word: u32) -> vec4i {
    return bitcast<vec4i>(vec4(word) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u);
}
{% endif %}

{% if not exact %}
fn decode(row: Row, chunk: u32, j: u32) -> array<vec4f, 8> {
    var w: array<vec4f, 8>;
    {% if format == "F32" %}
    {% for i in range(8) %}
    w[{{ i }}] = bitcast<vec4f>(body(row, 64u * chunk + 8u * j + {{ i }}u));
    {% endfor %}
    {% elif format in ("F16", "BF16") %}
    {% for i in range(4) %}
    let pairs{{ i }} = body(row, 32u * chunk + 4u * j + {{ i }}u);
    {% for words in ("xxyy", "zzww") %}
    {
        let bits = (pairs{{ i }}.{{ words }} >> vec4(0u, 16u, 0u, 16u));
        {% if format == "F16" %}
        let values = vec4(from_half(bits.x), from_half(bits.y), from_half(bits.z), from_half(bits.w));
        {% else %}
        let values = bitcast<vec4f>(bits << vec4(16u));
        {% endif %}
        w[{{ 2 * i + loop.index0 }}] = values;
    }
    {% endfor %}
    {% endfor %}
    {% else %}
    let b = unpack(row, chunk, j, 0u);
    {% for i in range(4) %}
    w[{{ i }}] = b.scales.x * vec4f(signed_bytes(b.first[{{ i }}])) - b.minimums.x;
    w[{{ i + 4 }}] = b.scales.y * vec4f(signed_bytes(b.second[{{ i }}])) - b.minimums.y;
    {% endfor %}
    {% endif %}
    return w;
}
{% endif %}
