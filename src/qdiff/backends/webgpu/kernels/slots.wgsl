// A step's slots: `used` for each token, each with an expert.
//
// sort_slots.wgsl gathers them in tiles of one expert. A tile is its expert, then `tokens` slots.
// What is left over holds NONE.
const NONE = 0xffffffffu;
const TILE_WORDS = {{ tokens + 1 }}u;

{% if reads_routes %}
var<storage, read> routes: array<f32>;

// Routes may come from another engine's taps, so they can hold anything.
fn expert_of(slot: u32) -> u32 {
    let id = routes[slot / shape.used * shape.routes_pitch + slot % shape.used];
    return min(u32(clamp(id, 0f, f32(shape.experts))), shape.experts - 1u);
}
{% endif %}
