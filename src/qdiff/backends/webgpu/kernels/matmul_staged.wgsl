// For many tokens under `exact`. The workgroup unpacks a few blocks of its rows into workgroup
// memory, beside its tokens' blocks. Then each thread adds them to the sums of `rows` rows by its
// slice's share of the tokens.
{% set stage = (blocks + parts - 1) // parts %}
{% set own, threads = tokens // slices, lanes * slices %}
{% set unpacks = (stage * parts * rows + slices - 1) // slices %}
{% set copies = (5 * stage * tokens + threads - 1) // threads %}
{% if is_first %}
// The last index is the only one that a product does not know beforehand, so it is checked once.
var<workgroup> staged_rows: array<array<array<vec4u, LANES>, 3>, {{ stage * parts * rows }}>;
var<workgroup> staged_tokens: array<array<vec4u, {{ 5 * stage * own + 1 - 5 * stage * own % 2 }}>, SLICES>;
{% endif %}

fn staged_block(index: u32, lane: u32) -> Block {
    let scales = bitcast<vec4f>(staged_rows[index][2][lane]);
    return Block(staged_rows[index][0][lane], staged_rows[index][1][lane], scales.xz, scales.yw);
}

fn multiply(share: Share, lane: u32, slice: u32) {
    // A thread unpacks these of [block][part][row], and copies these of [token][block][vector].
    {% for i in range(unpacks) %}
    let unit{{ i }} = {{ i }}u * SLICES + slice;
    let row{{ i }} = row_of(share, unit{{ i }} % {{ rows }}u * LANES + lane);
    {% endfor %}
    {% for i in range(copies) %}
    let vector{{ i }} = min({{ i }}u * THREADS + slice * LANES + lane, {{ 5 * stage * tokens - 1 }}u);
    let place{{ i }} = 5u * place_of(token_of(share, vector{{ i }} / {{ 5 * stage }}u));
    {% endfor %}

    var totals = array<f32, {{ rows * own }}>();
    var sums = array<f32, {{ rows * own }}>();
    for (var first = 0u; first < shape.blocks; first += {{ stage }}u) {
        {% for i in range(copies) %}
        let copied{{ i }} = x[place{{ i }} + min(5u * first + vector{{ i }} % {{ 5 * stage }}u, 5u * shape.blocks - 1u)];
        {% endfor %}
        {% for i in range(unpacks) %}
        var w{{ i }} = Block();
        let block{{ i }} = first + unit{{ i }} / {{ parts * rows }}u;
        if (unit{{ i }} < {{ stage * parts * rows }}u && block{{ i }} < shape.blocks) {  // Else it adds nothing.
            w{{ i }} = unpack(row{{ i }}, block{{ i }} / 8u, block{{ i }} % 8u, unit{{ i }} / {{ rows }}u % {{ parts }}u);
        }
        {% endfor %}
        workgroupBarrier();
        {% for i in range(unpacks) %}
        if (unit{{ i }} < {{ stage * parts * rows }}u) {
            staged_rows[unit{{ i }}][0][lane] = w{{ i }}.first;
            staged_rows[unit{{ i }}][1][lane] = w{{ i }}.second;
            staged_rows[unit{{ i }}][2][lane] = bitcast<vec4u>(vec4(w{{ i }}.scales, w{{ i }}.minimums).xzyw);
        }
        {% endfor %}
        {% for i in range(copies) %}
        staged_tokens[vector{{ i }} / {{ 5 * stage * own }}u][vector{{ i }} % {{ 5 * stage * own }}u] = copied{{ i }};
        {% endfor %}
        workgroupBarrier();

        {% for b in range(stage * parts) %}
        {
            {% for r in range(rows) %}
            let weights{{ r }} = staged_block({{ b * rows + r }}u, lane);
            {% endfor %}
            {% for t in range(own) %}
            let a{{ t }} = Rounded({% for i in range(5) %}staged_tokens[slice][{{ 5 * (t * stage + b // parts) + i }}], {% endfor %});
            {% for r in range(rows) %}
            sums[{{ t * rows + r }}] = accumulate(sums[{{ t * rows + r }}], weights{{ r }}, a{{ t }});
            {% endfor %}
            {% endfor %}
        }
        {% endfor %}
        if ((first + {{ stage }}u) % 8u == 0u || first + {{ stage }}u >= shape.blocks) {
            {% for i in range(rows * own) %}
            totals[{{ i }}] = add(totals[{{ i }}], sums[{{ i }}]);
            sums[{{ i }}] = 0f;
            {% endfor %}
        }
    }
    {% for i in range(rows * own) %}
    store(share, token_of(share, slice * {{ own }}u + {{ i // rows }}u), {{ i % rows }}u * LANES + lane, totals[{{ i }}]);
    {% endfor %}
}
