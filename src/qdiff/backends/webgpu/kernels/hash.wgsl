// The step hash of a row of logits: BLAKE3, from its specification. A workgroup takes a row, and a
// thread a chunk of 1,024 bytes at a time.
struct Shape { vocabulary: u32, vectors: u32 }  // The second is of a row's pitch.
var<uniform> shape: Shape;

struct Chain { first: vec4u, second: vec4u }
alias Message = array<vec4u, 4>;

var<storage, read> logits: array<vec4u>;
var<storage, read_write> chains: array<Chain>;
var<storage, read_write> hashes: array<vec2u>;

const THREADS = 256u;
const CHUNK_START = 1u;
const CHUNK_END = 2u;
const PARENT = 4u;
const ROOT = 8u;
const INITIAL = Chain(
    vec4(0x6a09e667u, 0xbb67ae85u, 0x3c6ef372u, 0xa54ff53au),
    vec4(0x510e527fu, 0x9b05688cu, 0x1f83d9abu, 0x5be0cd19u),
);

fn turned(x: vec4u, bits: u32) -> vec4u { return (x >> vec4(bits)) | (x << vec4(32u - bits)); }

{% macro word(i) %}m[{{ i // 4 }}][{{ i % 4 }}]{% endmacro %}
// A vector is a row of the state, so all four columns mix at once. Turned, the diagonals do.
fn compress(chain: Chain, message: Message, counter: u32, bytes: u32, flags: u32) -> Chain {
    var a = chain.first;
    var b = chain.second;
    var c = INITIAL.first;
    var d = vec4(counter, 0u, bytes, flags);
    var m = message;
    for (var rounds = 0; rounds < 7; rounds++) {
        {% for turn, back in [("yzwx", "wxyz"), ("wxyz", "yzwx")] %}
        {% set half = 2 * loop.index0 %}
        {% for words, first, second in [("xz", 16, 12), ("yw", 8, 7)] %}
        a += b + vec4(m[{{ half }}].{{ words }}, m[{{ half + 1 }}].{{ words }});
        d = turned(d ^ a, {{ first }}u);
        c += d;
        b = turned(b ^ c, {{ second }}u);
        {% endfor %}
        b = b.{{ turn }};
        c = c.zwxy;
        d = d.{{ back }};
        {% endfor %}
        m = Message({% for four in [(2, 6, 3, 10), (7, 0, 4, 13), (1, 11, 12, 5), (9, 14, 15, 8)] %}
            vec4({% for i in four %}{{ word(i) }}, {% endfor %}),{% endfor %}
        );
    }
    return Chain(a ^ c, b ^ d);
}

fn four_at(row: u32, first: u32) -> vec4u {
    let four = logits[row * shape.vectors + min(first / 4u, shape.vectors - 1u)];
    return select(vec4u(), four, first + vec4(0u, 1u, 2u, 3u) < vec4(shape.vocabulary));
}

fn message_at(row: u32, first: u32) -> Message {
    return Message({% for i in range(4) %}four_at(row, first + {{ 4 * i }}u), {% endfor %});
}

fn hash_chunk(row: u32, chunk: u32) -> Chain {
    let start = 256u * chunk;
    let end = min(start + 256u, shape.vocabulary);
    let ends = CHUNK_END | select(0u, ROOT, shape.vocabulary <= 256u);
    var chain = INITIAL;
    var next = message_at(row, start);
    for (var first = start; first < end; first += 16u) {
        let message = next;
        next = message_at(row, first + 16u);
        let flags = select(0u, CHUNK_START, first == start) | select(0u, ends, first + 16u >= end);
        chain = compress(chain, message, chunk, 4u * min(16u, end - first), flags);
    }
    return chain;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.y;
    let chunks = (shape.vocabulary + 255u) / 256u;
    let first = row * chunks;
    for (var chunk = thread; chunk < chunks; chunk += THREADS) { chains[first + chunk] = hash_chunk(row, chunk); }
    // A parent takes its left child's place.
    for (var span = 1u; span < chunks; span *= 2u) {
        storageBarrier();
        let flags = PARENT | select(0u, ROOT, 2u * span >= chunks);
        for (var at = 2u * span * thread; at + span < chunks; at += 2u * span * THREADS) {
            let left = chains[first + at];
            let right = chains[first + at + span];
            chains[first + at] = compress(INITIAL, Message(left.first, left.second, right.first, right.second), 0u, 64u, flags);
        }
    }
    if (thread == 0u) { hashes[row] = chains[first].first.xy; }
}
