// One matrix of matmul.wgsl: its weights, its sums and its result. What this declares is numbered.
{% set format, head_bytes, grid_bytes = matrix.format, matrix.head_bytes, matrix.grid_bytes %}
{% set minimums = matrix.minimums %}
{% include "formats.wgsl" %}

{% if biased %}
var<storage, read> bias: array<f32>;
{% endif %}
{% if matrices | length == 1 %}
var<storage, read> residual: array<f32>;
{% endif %}
var<storage, read_write> y: array<f32>;

fn row_of(share: Share, index: u32) -> Row { return find_row(min(share.row + index, shape.rows_{{ n }} - 1u)); }

{% if exact %}
fn accumulate(before: f32, w: Block, a: Rounded) -> f32 {
    {% if matrix.group == 16 %}
    let first = add_dots(256 * add_dots(0, w.first, a.high_first), w.first, a.low_first);
    let second = add_dots(256 * add_dots(0, w.second, a.high_second), w.second, a.low_second);
    {% else %}
    let high = add_dots(add_dots(0, w.first, a.high_first), w.second, a.high_second);
    let both = add_dots(add_dots(256 * high, w.first, a.low_first), w.second, a.low_second);
    {% endif %}
    let totals = bitcast<vec4f>(a.totals);
    var sum = before;
    {% for integer, side, total in
        ([("first", "x", "z"), ("second", "y", "w")] if matrix.group == 16 else [("both", "x", "y")]) %}
    sum = add(sum, mul(f32({{ integer }}), mul(w.scales.{{ side }}, totals.x)));
    {% if minimums %}
    sum = sub(sum, mul(w.minimums.{{ side }}, totals.{{ total }}));
    {% endif %}
    {% endfor %}
    return sum;
}
{% endif %}

// The result for row `index` of the share.
fn store(share: Share, token: u32, index: u32, total: f32) {
    let row = share.row + index;
    let column = shape.first_row_{{ n }} + row - share.origin;
    if (row >= shape.rows_{{ n }} || column >= shape.pitch_{{ n }} || token == NONE) { return; }
    let at = token * shape.pitch_{{ n }} + column;
    var value = total;
    {% if biased %}
    if (shape.has_bias_{{ n }} != 0u) { value = add(value, flush(bias[shape.first_row_{{ n }} + row])); }
    {% endif %}
    value = flush(value);
    {% if matrices | length == 1 %}
    if (shape.has_residual != 0u) { value = flush(add(value, residual[at])); }
    {% endif %}
    y[at] = value;
}
