// Part of formats.wgsl: the formats whose blocks hold indices into a grid. The grid starts the
// buffer, with a word for each entry: see files/grids.py.

fn entries(indices: vec4u) -> vec4u {
    return vec4({% for i in "xyzw" %}packed[indices.{{ i }} / 4u][indices.{{ i }} % 4u], {% endfor %});
}
// The four fields of a word that start `stride` bits apart.
fn quarters(word: u32, stride: u32, mask: u32) -> vec4u {
    return (vec4(word) >> (vec4(0u, 1u, 2u, 3u) * stride)) & vec4(mask);
}
// Eight signs from seven bits: an even number of them is set.
fn with_parity(sevens: vec4u) -> vec4u {
    return sevens | ((countOneBits(sevens) & vec4(1u)) << vec4(7u));
}
// Negates the bytes that the low four of `signs` mark. No carry crosses, as no byte is zero.
fn negated(bytes: vec4u, signs: vec4u) -> vec4u {
    let ones = ((signs & vec4(15u)) * 0x00204081u) & vec4(0x01010101u);
    return (bytes ^ (ones * 255u)) + ones;
}
// The low four nibbles of each word, as bytes.
fn spread(nibbles: vec4u) -> vec4u {
    let pairs = (nibbles & vec4(0xffu)) | ((nibbles & vec4(0xff00u)) << vec4(8u));
    return (pairs | (pairs << vec4(4u))) & vec4(0x0f0f0f0fu);
}
// The scales are odd multiples of a fraction of the half `d`.
fn odd_scales(d: u32, unit: f32, steps: vec2u) -> vec2f {
    return scaled(d, vec2i(2u * steps + 1u)) * unit;
}

fn unpack(row: Row, chunk: u32, j: u32, part: u32) -> Block {
    var b: Block;
    let at = {{ matrix.body_bytes // 16 }}u * chunk;
    let top = {{ head_bytes // 2 }}u * chunk;
    {% if format.startswith("IQ3") %}
    let two = body(row, at + j / 2u);
    let indices = select(two.xy, two.zw, j % 2u == 1u);
    let rest = body(row, at + 4u + j / 4u)[j % 4u];
    {% if format == "IQ3_XXS" %}
    let ninths = 0u;
    let signs = with_parity(quarters(rest, 7u, 127u));
    b.scales = odd_scales(head(row, top), 0.25f, vec2(rest >> 28u));
    {% else %}
    let ninths = head(row, top + 1u + j / 2u) >> (j % 2u * 8u);
    let signs = quarters(rest, 8u, 255u);
    let step = (head(row, top + 5u + j / 4u) >> (j % 4u * 4u)) & 15u;
    b.scales = odd_scales(head(row, top), 1f, vec2(step));
    {% endif %}
    {% for side, word, lanes in (("first", "x", "xxyy"), ("second", "y", "zzww")) %}
    b.{{ side }} = negated(
        entries(quarters(indices.{{ word }}, 8u, 255u) + 256u * quarters(ninths >> {{ 4 * loop.index0 }}u, 1u, 1u)),
        signs.{{ lanes }} >> vec4(0u, 4u, 0u, 4u),
    );
    {% endfor %}

    {% else %}
    // Four entries of eight codes.
    {% if format in ("IQ2_XXS", "IQ2_XS") %}
    let four = body(row, at + j / 2u);
    let two = select(four.xy, four.zw, j % 2u == 1u);
    {% else %}
    let low = quarters(body(row, at + j / 4u)[j % 4u], 8u, 255u);
    {% endif %}
    {% if format == "IQ2_XXS" %}
    let indices = quarters(two.x, 8u, 255u);
    let signs = with_parity(quarters(two.y, 7u, 127u));
    let steps = vec2(two.y >> 28u);
    {% elif format == "IQ2_XS" %}
    let both = (two.xxyy >> vec4(0u, 16u, 0u, 16u)) & vec4(0xffffu);
    let indices = both & vec4(511u);
    let signs = with_parity(both >> vec4(9u));
    let steps = quarters(head(row, top + 1u + j / 2u) >> (j % 2u * 8u), 4u, 15u).xy;
    {% elif format == "IQ2_S" %}
    let last = body(row, at + 4u);
    let rest = select(last.xz, last.yw, j >= 4u) >> vec2(j % 4u * 8u);
    let indices = low + 256u * quarters(rest.x, 2u, 3u);
    let signs = quarters(body(row, at + 2u + j / 4u)[j % 4u], 8u, 255u);
    let steps = quarters(rest.y, 4u, 15u).xy;
    {% else %}
    let rest = body(row, at + 2u)[j / 2u] >> (j % 2u * 16u);
    {% if format == "IQ1_S" %}
    let indices = low + 256u * quarters(rest, 3u, 7u);
    let minus = vec4((rest >> 15u) & 1u);
    let steps = vec2((rest >> 12u) & 7u);
    {% else %}
    let indices = low + 256u * quarters(rest, 4u, 7u);
    let minus = quarters(rest >> 3u, 4u, 1u);
    let steps = quarters(head(row, top + j / 2u) >> (j % 2u * 6u), 3u, 7u).xy;
    {% endif %}
    {% endif %}

    {% if format == "IQ1_M" %}
    var d = 0u;  // It lies in the top nibbles of the four 16-bit words that hold the steps.
    {% for i in range(4) %}
    d |= (head(row, top + {{ i }}u) >> 12u) << {{ 4 * i }}u;
    {% endfor %}
    {% else %}
    let d = head(row, top);
    {% endif %}
    b.scales = odd_scales(d, 0.125f, steps);
    let octets = entries(indices);
    {% for side, lanes in (("first", "xxyy"), ("second", "zzww")) %}
    {
        let ranks = spread(octets.{{ lanes }} >> vec4(0u, 16u, 0u, 16u));
        {% if format.startswith("IQ1") %}
        // -1, 0 and 1 in eighths, plus one or minus one.
        b.{{ side }} = centre(8u * ranks + (1u - minus.{{ lanes }}) * 0x02020202u, 9u);
        {% else %}
        let sizes = 17u * ranks + field(ranks, 1u, 1u) + 0x08080808u;  // 8, 25 and 43.
        b.{{ side }} = negated(sizes, signs.{{ lanes }} >> vec4(0u, 4u, 0u, 4u));
        {% endif %}
    }
    {% endfor %}
    {% endif %}
    return b;
}
