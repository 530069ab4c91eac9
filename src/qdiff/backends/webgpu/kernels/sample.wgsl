// `Sampling.choose` of numerics/sampling.py, without a sort. Each stage is a dispatch, whose grid is
// (slices, rows), or (1, rows) for `cut` and `pick`.
//
// Weights are integers, so they may be added in any order. A histogram by distance from the best
// logit shows in which bin a filter cuts, and finer ones narrow that bin down to one token.
{% set exact = true %}
{% include "arithmetic.wgsl" %}
{% include "wide.wgsl" %}

struct Shape { vocabulary: u32, vectors: u32 }  // The second is of a row's pitch.
var<uniform> shape: Shape;

const THREADS = 256u;
const SLICE = 16u * THREADS;
const BINS = 4u * THREADS;
const BINS_PER_OCTAVE = 30f;  // Beyond the last, weights are 0.
const NOT_FINITE = 0xffffffffu;  // A rank.

// `steepness` is a float32, with a sign for a greedy choice, and `top_p` a float64.
struct Draw { steepness: u32, top_k: u32, top_p: Wide, least: f32, random: Wide }
struct Sum { low: atomic<u32>, high: atomic<u32> }

// What the stages know of a row. It starts as zeros.
struct Work {
    best: atomic<u32>,  // A rank.
    last_kept: Wide,    // A key.
    masses: array<Sum, BINS>,
    counts: array<atomic<u32>, BINS>,
    slices: array<Wide, BINS>,
}

var<storage, read> logits: array<vec4u>;
var<storage, read> draws: array<Draw>;
var<storage, read_write> works: array<Work>;

var<private> thread: u32;
var<private> row: u32;
var<private> draw: Draw;
var<private> best: u32;

// Logits go by their ranks: integers in the same order, with one for both zeros.
fn rank_of(bits: u32) -> u32 {
    let size = bits & ~SIGN;
    return select(select(SIGN + size, SIGN - size, bits >= SIGN), NOT_FINITE, size >= INFINITE);
}
fn logit_of(rank: u32) -> f32 { return bitcast<f32>(select(rank - SIGN, 0u - rank, rank < SIGN)); }
fn rank_at(id: u32) -> u32 { return rank_of(logits[row * shape.vectors + id / 4u][id % 4u]); }

// A larger logit, and then a lower id, gives a larger key.
fn key_of(rank: u32, id: u32) -> Wide { return Wide(~id, rank); }

fn has_top_p() -> bool { return draw.top_p.y < 0x3ff00000u; }
fn has_filter() -> bool { return best != NOT_FINITE && (draw.top_k > 0u || has_top_p()); }

fn exponent(rank: u32) -> f32 {
    let gap = sub(logit_of(rank), logit_of(best));
    // A device may flush a subnormal steepness, so the gap lends it some powers of two.
    let lent = mul(mul(gap, 0x1p-100f), f32(draw.steepness) * 0x1p-49f);
    let power = select(mul(gap, bitcast<f32>(draw.steepness)), lent, draw.steepness < 0x800000u);
    return select(flush(power), -64f, magnitude(gap) >= INFINITE || magnitude(power) >= magnitude(64f));
}
fn weight_of(rank: u32) -> Wide { return widened(held(round(two_to(exponent(rank)) * 0x1p32f))); }
fn bin_of(rank: u32) -> u32 { return min(u32(-exponent(rank) * BINS_PER_OCTAVE), BINS - 1u); }

// Its weight, if the filters keep it. A greedy choice is the first of the best.
fn kept(rank: u32, id: u32) -> Wide {
    if (draw.steepness >= SIGN) { return Wide(u32(rank == best), 0u); }
    let weight = weight_of(rank);
    let is_cut = less(key_of(rank, id), works[row].last_kept) || less(weight, widened(draw.least));
    return select(weight, Wide(), is_cut);
}

{# The body sees `rank` and `id` for each of this thread's tokens of a slice. #}
{% macro for_slice(slice) %}
{
    let first = {{ slice }} * SLICE / 4u + thread;
    {% for i in range(4) %}
    let four{{ i }} = logits[row * shape.vectors + min(first + {{ i }}u * THREADS, shape.vectors - 1u)];
    {% endfor %}
    for (var lane = 0u; lane < 4u; lane++) {
        {% for i in range(4) %}
        {
            let id = 4u * (first + {{ i }}u * THREADS) + lane;
            let rank = rank_of(four{{ i }}[lane]);
            if (id < shape.vocabulary) { {{ caller() }} }
        }
        {% endfor %}
    }
}
{% endmacro %}

{# Whoever makes the low word wrap around carries. #}
{% macro add_to(sum, value) %}
{
    let added = {{ value }};
    if (!is_zero(added)) {
        let high = added.y + u32(atomicAdd(&{{ sum }}.low, added.x) + added.x < added.x);
        if (high > 0u) { atomicAdd(&{{ sum }}.high, high); }
    }
}
{% endmacro %}
{% macro clear(sum) %}atomicStore(&{{ sum }}.low, 0u); atomicStore(&{{ sum }}.high, 0u);{% endmacro %}
{% macro value_of(sum) %}Wide(atomicLoad(&{{ sum }}.low), atomicLoad(&{{ sum }}.high)){% endmacro %}

// `left` is what the values before it leave of the target, and 0 if all of them fall short.
struct Found { index: u32, left: Wide }
struct Running { before: Wide, total: Wide }
var<workgroup> found: Found;
var<workgroup> owns: array<Wide, THREADS>;
var<workgroup> sixteens: array<Wide, 16>;

// The sum of the threads before this one, and of all.
fn running(own: Wide) -> Running {
    workgroupBarrier();
    owns[thread] = own;
    workgroupBarrier();
    var sums = Running();
    for (var i = thread & ~15u; i < thread; i++) { sums.before = plus(sums.before, owns[i]); }
    if (thread % 16u == 15u) { sixteens[thread / 16u] = plus(sums.before, own); }
    if (thread == 0u) { found = Found(); }
    workgroupBarrier();
    for (var i = 0u; i < 16u; i++) {
        sums.total = plus(sums.total, sixteens[i]);
        sums.before = plus(sums.before, select(Wide(), sixteens[i], i < thread / 16u));
    }
    return sums;
}

{# Sets `result` to where the running sum of `value`, by `i`, first reaches `goal`, by `total`. #}
{% macro find(result, each, value, goal) %}
{
    var values: array<Wide, {{ each }}>;
    var own = Wide();
    for (var n = 0u; n < {{ each }}u; n++) {
        let i = {{ each }}u * thread + n;
        values[n] = {{ value }};
        own = plus(own, values[n]);
    }
    let sums = running(own);
    let total = sums.total;
    let wanted = {{ goal }};
    var before = sums.before;
    for (var n = 0u; n < {{ each }}u && less(before, wanted); n++) {
        let left = minus(wanted, before);
        if (!less(values[n], left)) { found = Found({{ each }}u * thread + n, left); }
        before = plus(before, values[n]);
    }
}
let {{ result }} = workgroupUniformLoad(&found);
{% endmacro %}

{% if stage == "survey" %}
var<workgroup> slice_best: atomic<u32>;

fn run(slice: u32) {
    atomicStore(&slice_best, 0u);  // wgpu does not clear a workgroup's memory.
    workgroupBarrier();
    var own = 0u;
    {% call for_slice("slice") %} own = max(own, rank); {% endcall %}
    atomicMax(&slice_best, own);
    workgroupBarrier();
    if (thread == 0u) { atomicMax(&works[row].best, atomicLoad(&slice_best)); }
}

{% elif stage == "tally" %}
var<workgroup> masses: array<Sum, BINS>;
var<workgroup> counts: array<atomic<u32>, BINS>;

fn run(slice: u32) {
    for (var bin = thread; bin < BINS; bin += THREADS) {
        {{ clear("masses[bin]") }}
        atomicStore(&counts[bin], 0u);
    }
    workgroupBarrier();
    if (has_filter()) {
        {% call for_slice("slice") %}
        let weight = weight_of(rank);
        let bin = bin_of(rank);
        {{ add_to("masses[bin]", "weight") }}
        if (draw.top_k > 0u && !is_zero(weight)) { atomicAdd(&counts[bin], 1u); }
        {% endcall %}
    }
    workgroupBarrier();
    for (var bin = thread; bin < BINS; bin += THREADS) {
        {{ add_to("works[row].masses[bin]", value_of("masses[bin]")) }}
        let count = atomicLoad(&counts[bin]);
        if (count > 0u) { atomicAdd(&works[row].counts[bin], count); }
    }
}

{% elif stage == "cut" %}
// The ids in the bin that is cut. If there are more, each round goes through the whole row.
const ROOM = 2560u;
var<workgroup> listed: array<u32, ROOM>;
var<workgroup> in_bin: atomic<u32>;
var<workgroup> digits: array<Sum, THREADS>;

{% macro for_candidates() %}
for (var at = thread; at < select(count, shape.vocabulary, count > ROOM); at += THREADS) {
    let id = select(listed[min(at, ROOM - 1u)], at, count > ROOM);
    let rank = rank_at(id);
    let key = key_of(rank, id);
    let weight = select(Wide(), weight_of(rank), bin_of(rank) == bin.index);
    {{ caller() }}
}
{% endmacro %}

fn is_alone(digit: u32, measure: Wide) -> bool { return all({{ value_of("digits[digit]") }} == measure); }

// The last token that a filter keeps, and the weight of all up to it. Both are 0 if it cuts none.
struct Cut { key: Wide, mass: Wide }

fn cut(is_top_k: bool, before: Cut) -> Cut {
    if (thread == 0u) { atomicStore(&in_bin, 0u); }
    {{ find("bin", 4,
        "select(%s, Wide(atomicLoad(&works[row].counts[i]), 0u), is_top_k)" % value_of("works[row].masses[i]"),
        "select(share_of(select(before.mass, total, is_zero(before.mass)), draw.top_p), Wide(draw.top_k, 0u), is_top_k)") }}
    if (is_zero(bin.left)) { return before; }
    for (var slice = 0u; slice * SLICE < shape.vocabulary; slice++) {
        {% call for_slice("slice") %}
        if (bin_of(rank) == bin.index) { listed[min(atomicAdd(&in_bin, 1u), ROOM - 1u)] = id; }
        {% endcall %}
    }
    workgroupBarrier();
    let count = atomicLoad(&in_bin);

    var last = Wide();  // A byte at a time, from the top.
    var rest = bin.left;
    for (var known = 0u; known < 64u; known += 8u) {
        workgroupBarrier();
        {{ clear("digits[thread]") }}
        workgroupBarrier();
        {% call for_candidates() %}
        let start = lowered(key, 56u - known);
        if (all(lowered(start, 8u) == last) && !is_zero(weight)) {
            {{ add_to("digits[~start.x & 255u]", "select(weight, ONE, is_top_k)") }}
        }
        {% endcall %}
        workgroupBarrier();
        {{ find("digit", 1, value_of("digits[i]"), "rest") }}
        last = raised(last, 8u) | Wide(255u - digit.index, 0u);
        rest = digit.left;
        // The ids matter only if the cut falls among equal logits.
        if (known == 24u && is_alone(digit.index, select(weight_of(last.x), ONE, is_top_k))) {
            last = raised(last, 32u);
            break;
        }
    }

    var mass = Wide();
    for (var i = thread; i < bin.index; i += THREADS) { mass = plus(mass, {{ value_of("works[row].masses[i]") }}); }
    {% call for_candidates() %} mass = plus(mass, select(weight, Wide(), less(key, last))); {% endcall %}
    return Cut(last, running(mass).total);
}

fn run(slice: u32) {
    if (!has_filter()) { return; }
    var so_far = Cut();
    for (var i = u32(draw.top_k == 0u); i <= u32(has_top_p()); i++) { so_far = cut(i == 0u, so_far); }
    if (thread == 0u) { works[row].last_kept = so_far.key; }
}

{% elif stage == "weigh" %}
fn run(slice: u32) {
    var own = Wide();
    {% call for_slice("slice") %} own = plus(own, kept(rank, id)); {% endcall %}
    let total = running(own).total;
    if (thread == 0u) { works[row].slices[slice] = total; }
}

{% elif stage == "pick" %}
var<storage, read_write> tokens: array<i32>;

fn kept_at(id: u32) -> Wide {
    return select(Wide(), kept(rank_at(min(id, shape.vocabulary - 1u)), id), id < shape.vocabulary);
}

// Draws among the tokens that are kept, in the order of their ids.
fn run(only: u32) {
    {{ find("slice", 4, "works[row].slices[i]", "plus(product(draw.random, total).high, ONE)") }}
    {{ find("token", 16, "kept_at(slice.index * SLICE + i)", "slice.left") }}
    if (thread == 0u) { tokens[row] = select(i32(slice.index * SLICE + token.index), -1, best == NOT_FINITE); }
}
{% endif %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    thread = index;
    row = group.y;
    draw = draws[row];
    best = atomicLoad(&works[row].best);
    run(group.x);
}
