"""The mixers with a KV cache. Each returns the input of its output projection."""

import numpy as np

from qdiff.families.architecture import Architecture
from qdiff.families.parts import Parts, by_head, constant, in_blocks, runs
from qdiff.graph import Attention, Node, Rope, Shift, SigmoidGate
from qdiff.numerics.rotation import Rotation


def angle_inputs(architecture: Architecture) -> dict[Rotation, str]:
    """The name of the graph's input for each rotation that the layers use."""
    used = (r for layer in architecture.layers for r in (layer.rotation, layer.query_rotation) if r)
    return {rotation: f"angles.{index}" for index, rotation in enumerate(dict.fromkeys(used))}


class Attentions:
    def __init__(self, parts: Parts) -> None:
        self.parts, self.model = parts, parts.model
        self.angles = angle_inputs(self.model)
        self.cached: dict[int, tuple[Node, Node]] = {}  # By layer, its keys and values.

    def plain(self, at: str, index: int, x: Node) -> Node:
        parts, layer = self.parts, self.model.layers[index]
        size = layer.head_size or self.model.head_size
        made = self._projections(at, index, x, size)
        q = parts.extra_norm(at + "attn_q_norm", made["q"], size)
        if layer.cache_of is None:
            k = parts.extra_norm(at + "attn_k_norm", made["k"], size)
            v = made.get("v", made["k"])
            if self.model.family.norms_values:
                v = parts.norm_by(at + "attn_v_norm", v, constant("ones", np.ones(size)))
        q = self._rotate(at + "rope_q", q, size, layer.query_rotation or layer.rotation)
        if layer.cache_of is None:
            self.cached[index] = self._rotate(at + "rope_k", k, size, layer.rotation), v
        k, v = self.cached[index if layer.cache_of is None else layer.cache_of]
        if "gate" not in made:
            return self._attend(at + "attn", index, q, k, v, size, size)
        mixed = self._attend(at + "attn_ungated", index, q, k, v, size, size)
        return parts.node(at + "attn", SigmoidGate(), made["gate"], mixed)

    def _projections(self, at: str, index: int, x: Node, size: int) -> dict[str, Node]:
        parts, layer, family = self.parts, self.model.layers[index], self.model.family
        queries = {"q": runs(layer.heads * size)[0]}
        if family.gates_attention:
            queries = dict(zip(("q", "gate"), runs(size, size, groups=layer.heads), strict=True))
        keys, made = layer.kv_heads * size, {}
        if parts.has(at + "attn_qkv.weight"):
            _, k, v = runs(sum(map(len, queries.values())), keys, keys)
            shares = queries | {"k": k, "v": v}
            named = [(f"{at}attn_{kind}", rows) for kind, rows in shares.items()]
            return dict(zip(shares, parts.split(at + "attn_qkv", x, named), strict=True))
        if family.gates_attention:
            named = [(f"{at}attn_{kind}", rows) for kind, rows in queries.items()]
            made["q"], made["gate"] = parts.split(at + "attn_q", x, named)
        else:
            made["q"] = parts.linear(at + "attn_q", x, layer.heads * size)
        if layer.cache_of is not None:  # Checkpoints keep weights that such a layer never uses.
            parts.unread -= {f"{at}attn_{kind}.weight" for kind in ("k", "k_norm", "v")}
            return made
        made["k"] = parts.linear(at + "attn_k", x, keys)
        if parts.has(at + "attn_v.weight") or not family.norms_values:
            made["v"] = parts.linear(at + "attn_v", x, keys)
        return made

    def latent(self, at: str, index: int, x: Node) -> Node:
        parts, layer, sizes = self.parts, self.model.layers[index], self.model.latent
        assert sizes
        assert layer.rotation
        heads, rank, rotated = layer.heads, sizes.rank, layer.rotation.head_size
        plain = sizes.key_size - rotated
        if sizes.query_rank:
            q = parts.norm(at + "attn_q_a_norm", parts.linear(at + "attn_q_a", x, sizes.query_rank))
            q = parts.linear(at + "attn_q_b", q, heads * sizes.key_size)
        else:
            q = parts.linear(at + "attn_q", x, heads * sizes.key_size)
        names = at + "attn_kv_a", at + "attn_k_rope"
        shares = list(zip(names, runs(rank, rotated), strict=True))
        latent, k_rope = parts.split(at + "attn_kv_a_mqa", x, shares)
        latent = parts.norm(at + "attn_kv_a_norm", latent)

        columns = by_head(q, sizes.key_size)
        q_rope = parts.gather(at + "attn_q_rope", columns[:, plain:], q)
        q_rope = self._rotate(at + "rope_q", q_rope, rotated, layer.rotation)
        k_rope = self._rotate(at + "rope_k", k_rope, rotated, layer.rotation)
        q = parts.gather(at + "attn_q_nope", columns[:, :plain], q)

        if parts.has(at + "attn_kv_b.weight") and not parts.has(at + "attn_k_b.weight"):
            # Older files lack the matrices that the small cache needs.
            names = at + "attn_k", at + "attn_v"
            shares = list(zip(names, runs(plain, sizes.value_size, groups=heads), strict=True))
            k, v = parts.split(at + "attn_kv_b", latent, shares)
            q = self._joined(at + "attn_queries", q, q_rope, plain, rotated)
            k = self._joined(at + "attn_keys", k, k_rope, plain, rotated)
            return self._attend(at + "attn", index, q, k, v, sizes.key_size, sizes.value_size)

        # The queries take the keys' matrix, and the values' comes after the attention. Each head
        # is then an expert that every token uses.
        parts.unread.discard(at + "attn_kv_b.weight")
        zeros = parts.gather(at + "heads~zeros", np.full(2 * heads, -1), latent)
        every = Shift(constant("heads", np.append(np.arange(heads), np.ones(heads))))
        routes = parts.node(at + "heads~routes", every, zeros)

        def by_heads(name: str, tap: str, y: Node, rows: int) -> Node:
            weights = parts.tensor(f"{at}{name}.weight", heads, rows, y.width // heads)
            return parts.expert_matmul(at + tap, y, routes, heads, weights, None, parts.tokens)

        q = by_heads("attn_k_b", "attn_k_b", q, rank)
        q = self._joined(at + "attn_queries", q, q_rope, rank, rotated)
        k = self._joined(at + "attn_keys", latent, k_rope, rank, rotated)
        mixed = self._attend(at + "attn_latent", index, q, k, latent, rank + rotated, rank)
        return by_heads("attn_v_b", "attn", mixed, sizes.value_size)

    def _joined(self, name: str, first: Node, second: Node, size: int, rotated: int) -> Node:
        """Each head of `first`, then its own of `second`, or the one that all share."""
        starts = by_head(first, size)
        ends = np.broadcast_to(first.width + by_head(second, rotated), (len(starts), rotated))
        return self.parts.gather(name, np.hstack([starts, ends]), first, second)

    def _rotate(self, name: str, x: Node, size: int, rotation: Rotation | None) -> Node:
        if rotation is None:
            return x
        parts, padded = self.parts, in_blocks(size)
        angles = parts.input(self.angles[rotation], rotation.head_size)
        op = Rope(padded, self.model.family.pairing, padded - rotation.head_size)
        x = parts.resize(f"{name}~input", x, size, padded)
        y = parts.node(name if padded == size else f"{name}~padded", op, x, angles)
        return parts.resize(name, y, padded, size)

    def _attend(
        self, name: str, index: int, q: Node, k: Node, v: Node, size: int, value_size: int
    ) -> Node:
        """Zeros fill heads up to the one size that the kernels take. They change no sum."""
        parts, layer, numerics = self.parts, self.model.layers[index], self.parts.setup.numerics
        padded, kv_heads = in_blocks(max(size, value_size)), k.width // size
        q = parts.resize(f"{name}~q", q, size, padded)
        k = parts.resize(f"{name}~k", k, size, padded)
        v = parts.resize(f"{name}~v", v, value_size, padded)
        q = parts.round(q, numerics.query_rounding)
        k, v = parts.round(k, numerics.cache_rounding), parts.round(v, numerics.cache_rounding)
        op = Attention(
            index if layer.cache_of is None else layer.cache_of,
            layer.heads,
            kv_heads,
            padded,
            self.model.attention_scale,
            layer.window,
            numerics.cache,
            parts.optional(f"blk.{index}.attn_sinks.weight", layer.heads),
            self.model.score_cap,
        )
        y = parts.node(name if padded == value_size else f"{name}~padded", op, q, k, v)
        return parts.resize(name, y, padded, value_size)
