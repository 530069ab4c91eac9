// Each thread reads its own operands, and holds `rows` x `tokens` sums. With several slices, each
// takes a chunk of 256 columns at a time, and the first adds the chunks in order.
alias Sums = array<f32, {{ rows * tokens }}>;
alias Places = array<u32, TOKENS>;

// Adds block `j` of a chunk to each of the thread's sums.
fn add_block(before: Sums, rows: array<Row, {{ rows }}>, places: Places, chunk: u32, j: u32) -> Sums {
    var sums = before;
    {% for r in range(rows) %}
    {% if exact %}
    {% for part in range(parts) %}
    let w{{ r }}_{{ part }} = unpack(rows[{{ r }}], chunk, j, {{ part }}u);
    {% endfor %}
    {% else %}
    let w{{ r }} = decode(rows[{{ r }}], chunk, j);
    {% endif %}
    {% endfor %}
    {% for t in range(tokens) %}
    {
        let at = (places[{{ t }}] + 8u * chunk + j) * {{ 5 if exact else 8 }}u;
        {% if exact %}
        let a = Rounded(x[at], x[at + 1u], x[at + 2u], x[at + 3u], x[at + 4u]);
        {% for r in range(rows) %}
        {% for part in range(parts) %}
        sums[{{ t * rows + r }}] = accumulate(sums[{{ t * rows + r }}], w{{ r }}_{{ part }}, a);
        {% endfor %}
        {% endfor %}
        {% else %}
        {% for i in range(8) %}
        let x{{ i }} = x[at + {{ i }}u];
        {% for r in range(rows) %}
        sums[{{ t * rows + r }}] += dot(w{{ r }}[{{ i }}], x{{ i }});
        {% endfor %}
        {% endfor %}
        {% endif %}
    }
    {% endfor %}
    return sums;
}

fn sum_chunk(rows: array<Row, {{ rows }}>, places: Places, chunk: u32) -> Sums {
    var sums = Sums();
    let count = min(8u, shape.blocks - min(shape.blocks, 8u * chunk));
    {% if blocks == 8 %}
    if (count == 8u) {  // With no branch between them, a whole chunk's loads are in flight at once.
        {% for j in range(8) %}
        sums = add_block(sums, rows, places, chunk, {{ j }}u);
        {% endfor %}
        return sums;
    }
    {% endif %}
    for (var j = 0u; j < count; j++) { sums = add_block(sums, rows, places, chunk, j); }
    return sums;
}

{% if slices > 1 and is_first %}
var<workgroup> chunk_sums: array<array<f32, {{ rows * tokens }}>, THREADS>;
{% endif %}

fn multiply(share: Share, lane: u32, slice: u32) {
    let places = Places({% for t in range(tokens) %}place_of(token_of(share, {{ t }}u)), {% endfor %});
    let rows = array({% for r in range(rows) %}row_of(share, {{ r }}u * LANES + lane), {% endfor %});
    var totals = Sums();
    for (var chunk = 0u; 8u * chunk < shape.blocks; chunk += SLICES) {
        let sums = sum_chunk(rows, places, chunk + slice);
        {% if slices > 1 %}
        chunk_sums[slice * LANES + lane] = sums;
        workgroupBarrier();
        if (slice == 0u) {
            {% for other in range(slices) %}
            {% for i in range(rows * tokens) %}
            totals[{{ i }}] = add(totals[{{ i }}], chunk_sums[{{ other }}u * LANES + lane][{{ i }}]);
            {% endfor %}
            {% endfor %}
        }
        workgroupBarrier();
        {% else %}
        {% for i in range(rows * tokens) %}
        totals[{{ i }}] = add(totals[{{ i }}], sums[{{ i }}]);
        {% endfor %}
        {% endif %}
    }
    if (slice == 0u) {
        {% for i in range(rows * tokens) %}
        store(share, token_of(share, {{ i // rows }}u), {{ i % rows }}u * LANES + lane, totals[{{ i }}]);
        {% endfor %}
    }
}
