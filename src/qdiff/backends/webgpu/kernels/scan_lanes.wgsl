// Eight lanes share a dot product, as `recurrence.dot` orders it: lane `i` has the values `i`,
// `i + 8` and so on, four to a vector.
const KEY_SIZE = {{ key_size }}u;

fn add_in_order(before: f32, terms: vec4f) -> f32 {
    return add(add(add(add(before, terms.x), terms.y), terms.z), terms.w);
}

{% for sums in shared_sums %}
var<workgroup> {{ sums }}: array<f32, {{ threads }}>;

// All threads must call it, and pass another barrier before they call it again.
fn total_of_{{ sums }}(thread: u32, own: f32) -> f32 {
    {{ sums }}[thread] = own;
    workgroupBarrier();
    let leader = thread & ~7u;
    let halves = add4(
        {% for half in (0, 4) %}
        vec4({% for i in range(4) %}{{ sums }}[leader + {{ half + i }}u], {% endfor %}),
        {% endfor %}
    );
    return add(add(halves.x, halves.z), add(halves.y, halves.w));
}
{% endfor %}
