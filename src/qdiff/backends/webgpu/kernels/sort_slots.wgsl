// A counting sort in one workgroup. The order of one expert's slots is open, and changes no bit.
{% set reads_routes = true %}
{% include "arithmetic.wgsl" %}

struct Shape { experts: u32, used: u32, routes_pitch: u32 }
var<uniform> shape: Shape;
{% include "slots.wgsl" %}
var<storage, read_write> sorted: array<u32>;

const THREADS = 256u;
const SLOTS = {{ tokens }}u;
var<workgroup> counts: array<atomic<u32>, {{ MAX_EXPERTS }}>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) lane: u32) {
    let slots = now.{{ rows }} * shape.used;
    let tiles = min(slots, slots / SLOTS + shape.experts);  // As products.py counts them.
    for (var i = lane; i < tiles * TILE_WORDS; i += THREADS) { sorted[i] = NONE; }
    for (var i = lane; i < shape.experts; i += THREADS) { atomicStore(&counts[i], 0u); }
    workgroupBarrier();
    for (var slot = lane; slot < slots; slot += THREADS) { atomicAdd(&counts[expert_of(slot)], 1u); }
    workgroupBarrier();
    if (lane == 0u) {
        var first = 0u;
        for (var i = 0u; i < shape.experts; i++) {
            first += (atomicExchange(&counts[i], first) + SLOTS - 1u) / SLOTS * SLOTS;
        }
    }
    storageBarrier();
    workgroupBarrier();
    for (var slot = lane; slot < slots; slot += THREADS) {
        let expert = expert_of(slot);
        let rank = atomicAdd(&counts[expert], 1u);
        sorted[rank / SLOTS * TILE_WORDS + 1u + rank % SLOTS] = slot;
        if (rank % SLOTS == 0u) { sorted[rank / SLOTS * TILE_WORDS] = expert; }
    }
}
