// For a few tokens under `exact`. A thread unpacks one row's chunk of 256 columns into registers, so
// all its loads are in flight at once, and then takes it through the tokens. The slices have
// neighbouring chunks, and each adds up those of its own tokens in order.
{% set copies = (40 + lanes - 1) // lanes %}
{% set own = (tokens + slices - 1) // slices %}
{% if is_first %}
// A token's chunks, of five vectors a block. The spare one moves the next chunk to other banks.
var<workgroup> chunks: array<array<vec4u, 41>, SLICES>;
var<workgroup> chunk_sums: array<array<array<f32, LANES>, SLICES>, TOKENS>;
{% endif %}

// This thread's part of its slice's chunk.
fn fetch(token: u32, chunk: u32, lane: u32) -> array<vec4u, {{ copies }}> {
    let first = 5u * place_of(token);
    let last = 5u * shape.blocks - 1u;
    return array({% for i in range(copies) %}
        x[first + min(40u * chunk + {{ i }}u * LANES + lane, last)],{% endfor %}
    );
}

// Past the last column, a block adds nothing.
fn block_at(row: Row, chunk: u32, j: u32, part: u32) -> Block {
    var w = unpack(row, min(chunk, (shape.blocks - 1u) / 8u), j, part);
    let inside = 8u * chunk + j < shape.blocks;
    return Block(w.first, w.second, select(vec2f(), w.scales, inside), select(vec2f(), w.minimums, inside));
}

fn multiply(share: Share, lane: u32, slice: u32) {
    let row = row_of(share, lane);
    var totals = array<f32, {{ own }}>();
    for (var first = 0u; 8u * first < shape.blocks; first += SLICES) {
        let chunk = first + slice;
        var fetched = fetch(token_of(share, 0u), chunk, lane);
        {% for i in range(8 * parts) %}
        let w{{ i }} = block_at(row, chunk, {{ i // parts }}u, {{ i % parts }}u);
        {% endfor %}
        {% if tokens == 1 %}
        {
            let t = 0u;
        {% else %}
        for (var t = 0u; t < TOKENS && token_of(share, t) != NONE; t++) {
        {% endif %}
            {% for i in range(copies) %}
            chunks[slice][min({{ i }}u * LANES + lane, 40u)] = fetched[{{ i }}];
            {% endfor %}
            workgroupBarrier();
            {% if tokens > 1 %}
            fetched = fetch(token_of(share, min(t + 1u, TOKENS - 1u)), chunk, lane);
            {% endif %}
            var sum = 0f;
            {% for j in range(8) %}
            let a{{ j }} = Rounded({% for i in range(5) %}chunks[slice][{{ 5 * j + i }}], {% endfor %});
            {% for part in range(parts) %}
            sum = accumulate(sum, w{{ j * parts + part }}, a{{ j }});
            {% endfor %}
            {% endfor %}
            chunk_sums[t][slice][lane] = sum;
            workgroupBarrier();
        }
        {% for i in range(own) %}
        if ({{ i }}u * SLICES + slice < TOKENS) {
            {% for other in range(slices) %}
            totals[{{ i }}] = add(totals[{{ i }}], chunk_sums[{{ i }}u * SLICES + slice][{{ other }}][lane]);
            {% endfor %}
        }
        {% endfor %}
    }
    {% for i in range(own) %}
    if ({{ i }}u * SLICES + slice < TOKENS) {
        store(share, token_of(share, {{ i }}u * SLICES + slice), lane, totals[{{ i }}]);
    }
    {% endfor %}
}
