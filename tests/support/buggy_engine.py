"""transformers' Llama on a GGUF's weights, with bugs that can be switched on.

It shares no code with qdiff: the `gguf` package reads the file.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from support import peers

MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}


@dataclass(frozen=True)
class Bug:
    base: float = 1.0  # Times the file's.
    stretch: float = 1.0
    ignores_divisors: bool = False
    wrong_pairs: bool = False  # Neighbours, in transformers' order.
    unpermuted: bool = False  # Halves, in the GGUF's order.
    epsilon: float = 1.0  # Times the file's.
    half_squares: bool = False
    softmax: str | None = None  # The type that the whole softmax runs in.
    sees_ahead: int = 0
    window: int | None = None
    tiled_heads: bool = False
    nibbles: str | None = None  # Of Q4_0: "interleaved" or "swapped".
    score_scale: float = 1.0
    gelu: bool = False
    layer: int | None = None  # The only layer that has the bug.


NONE = Bug()


class BuggyEngine:
    def __init__(self, path):
        self.torch, gguf = peers.package("torch"), peers.package("gguf")
        transformers = peers.package("transformers")
        reader = gguf.GGUFReader(path)
        setting = {
            key.removeprefix("llama."): field.contents()
            for key, field in reader.fields.items()
            if key.startswith("llama.")
        }
        weights = {t.name: gguf.quants.dequantize(t.data, t.tensor_type) for t in reader.tensors}
        weights.setdefault("output.weight", weights["token_embd.weight"])
        self.base = setting["rope.freq_base"]
        self.epsilon = setting["attention.layer_norm_rms_epsilon"]
        self.divisors = self.torch.tensor(weights.pop("rope_freqs.weight", 1.0))
        config = transformers.LlamaConfig(
            vocab_size=len(weights["output.weight"]),
            hidden_size=setting["embedding_length"],
            intermediate_size=setting["feed_forward_length"],
            num_hidden_layers=setting["block_count"],
            num_attention_heads=setting["attention.head_count"],
            num_key_value_heads=setting["attention.head_count_kv"],
            rms_norm_eps=self.epsilon,
            rope_parameters={"rope_type": "default", "rope_theta": self.base},
            tie_word_embeddings=False,
        )
        with self.torch.device("meta"):
            self.model = transformers.LlamaForCausalLM(config).eval()
        self.size = config.head_dim
        self.model.model.rotary_emb = type(self.model.model.rotary_emb)(config)
        self.model.model.rotary_emb.inv_freq /= self.divisors
        self.modules = {}
        for name, values in weights.items():
            name = name.removesuffix(".weight")
            _, layer, role = name.split(".") if name.startswith("blk.") else ("", "", name)
            path = f"model.layers.{layer}.{MODULES[role]}" if layer else OUTER[role]
            if role in ("attn_q", "attn_k"):  # A GGUF rotates neighbours, and transformers halves.
                pairs = values.reshape(-1, self.size // 2, 2, values.shape[1])
                values = pairs.swapaxes(1, 2).reshape(values.shape)
            self.modules[name] = self.model.get_submodule(path)
            self.modules[name].weight = self.torch.nn.Parameter(self.torch.tensor(values), False)
        self.q4_0 = {
            t.name.removesuffix(".weight") for t in reader.tensors if t.tensor_type.name == "Q4_0"
        }

    def stock(self, tokens, dtype="float32"):
        """The logits of transformers as it is."""
        torch = self.torch
        cast = {n: p.to(getattr(torch, dtype)) for n, p in self.model.named_parameters()}
        with torch.no_grad():
            output = torch.func.functional_call(self.model, cast, torch.tensor([tokens]))
        return output.logits[0].float().numpy()

    def logits(self, tokens, bug=NONE, eight_bit=False):
        return self.head(self.hidden([tokens], bug, eight_bit)[0], eight_bit)

    def taps(self, tokens, bug=NONE, eight_bit=False):
        """Every tap of a run file, and `logits`."""
        taps = {}
        hidden = self.hidden([tokens], bug, eight_bit, taps)[0]
        return taps | {"logits": self.head(hidden, eight_bit)}

    def head(self, hidden, eight_bit=False):
        x = self.torch.tensor(hidden)
        return self.model.lm_head(self._eight_bit(x) if eight_bit else x).numpy()

    def hidden(self, batch, bug=NONE, eight_bit=False, taps=None):
        """The head's input, [sequences, tokens, width]."""
        patches, hooks = {}, []

        def keep(name, value):
            if taps is not None:
                rows = value[0].numpy()
                if name.endswith(("_q", "_k")):
                    pairs = rows.reshape(len(rows), -1, 2, self.size // 2).swapaxes(2, 3)
                    rows = pairs.reshape(rows.shape)
                taps[name] = rows.copy()

        def watch(name, module):
            hooks.append(module.register_forward_hook(lambda _, __, y: keep(name, y)))

        def bug_at(name):
            return bug if bug.layer is None or name.startswith(f"blk.{bug.layer}.") else NONE

        for name, module in self.modules.items():
            watch("embed" if name == "token_embd" else name, module)
            if name.endswith("norm"):
                patches[module] = partial(self._norm, module, bug_at(name))
            elif name.startswith("blk."):
                nibbles = bug_at(name).nibbles if name in self.q4_0 else None
                patches[module] = partial(self._linear, module, nibbles, eight_bit)
        for index, layer in enumerate(self.model.model.layers):
            at = f"blk.{index}."
            watch(at + "out", layer)
            patches[layer.self_attn] = partial(self._attend, layer.self_attn, bug_at(at), at, keep)
            patches[layer.mlp] = partial(self._feed_forward, layer.mlp, bug_at(at), at, keep)
        for module, forward in patches.items():
            module.forward = forward
        try:
            with self.torch.no_grad():
                output = self.model.model(self.torch.tensor(batch), use_cache=False)
            return output.last_hidden_state.numpy()
        finally:
            for module in patches:
                del module.forward
            for hook in hooks:
                hook.remove()

    def _eight_bit(self, x):
        blocks = x.unflatten(-1, (-1, 32))
        scale = (blocks.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-30)
        return ((blocks / scale).round() * scale.half().float()).flatten(-2)

    def _linear(self, module, nibbles, eight_bit, x):
        weight = module.weight
        if nibbles:
            halves = weight.unflatten(1, (-1, 2, 16))  # A block's low nibbles, then its high ones.
            weight = (halves.flip(2) if nibbles == "swapped" else halves.transpose(2, 3)).flatten(1)
        return (self._eight_bit(x) if eight_bit else x) @ weight.T

    def _norm(self, module, bug, x):
        squares = x.half().square().float() if bug.half_squares else x.square()
        mean = squares.mean(-1, keepdim=True)
        return module.weight * (x * (mean + self.epsilon * bug.epsilon).rsqrt())

    def _feed_forward(self, mlp, bug, at, keep, x):
        activate = self.torch.nn.functional.gelu if bug.gelu else mlp.act_fn
        gated = activate(mlp.gate_proj(x)) * mlp.up_proj(x)
        keep(at + "ffn_act", gated)
        return mlp.down_proj(gated)

    def _rotate(self, x, bug):
        torch = self.torch
        speeds = (self.base * bug.base) ** -(torch.arange(0, self.size, 2) / self.size)
        speeds = speeds / bug.stretch / (1 if bug.ignores_divisors else self.divisors)
        angles = (torch.arange(x.shape[1])[:, None] * speeds)[:, None]
        if bug.unpermuted:
            x = x.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2)
        shape, axis = ((-1, 2), -1) if bug.wrong_pairs else ((2, -1), -2)
        a, b = x.unflatten(-1, shape).unbind(axis)
        turned = a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()
        x = torch.stack(turned, axis).flatten(-2)
        return x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) if bug.unpermuted else x

    def _attend(self, attention, bug, at, keep, hidden_states, **_):
        torch = self.torch
        q, k, v = (
            project(hidden_states).unflatten(-1, (-1, self.size))
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        q, k = self._rotate(q, bug), self._rotate(k, bug)
        keep(at + "rope_q", q.flatten(2))
        keep(at + "rope_k", k.flatten(2))
        copies = attention.num_key_value_groups
        k, v = (
            x.repeat(1, 1, copies, 1) if bug.tiled_heads else x.repeat_interleave(copies, 2)
            for x in (k, v)
        )
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * attention.scaling * bug.score_scale
        seen = torch.ones(scores.shape[-2:], dtype=torch.bool).tril(bug.sees_ahead)
        seen = seen.triu(1 - bug.window) if bug.window else seen
        seen[0, 0] = True
        scores = scores.masked_fill(~seen, -np.inf)
        if bug.softmax:
            scores = scores.to(getattr(torch, bug.softmax))
            odds = (scores - scores.amax(-1, keepdim=True)).exp()
            total = sum(odds.unbind(-1))
            odds = (odds / total[..., None]).float()
        else:
            odds = scores.softmax(-1)
        mixed = torch.einsum("bhqk,bkhd->bqhd", odds, v).flatten(2)
        keep(at + "attn", mixed)
        return attention.o_proj(mixed), None
