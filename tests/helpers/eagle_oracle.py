"""EAGLE heads with generated weights in each published layout, and their formulas in plain torch, with no cache.

Nothing here comes from surefoot. A layout states its config and, apart from that, what the config should be taken to
mean, so that a misread key shows as different logits.
"""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional

from tests.helpers import tiny

AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
DEPTH = 8  # of `deep_target`, whose default aux layers are 2, 4 and 5
EPS = 1e-3  # large enough that using another would show


@dataclass(frozen=True)
class Layout:
    """One way in which trainers save a head. `config` and `decoder` are written out; the rest is what they mean."""

    family: str  # "eagle", "flat" (EAGLE-3 from SafeAILab or SpecForge) or "speculators"
    config: dict = field(default_factory=dict)  # top-level keys
    decoder: dict = field(default_factory=dict)  # keys that describe the layers
    pickled: bool = False
    aux_layers: str = "default"  # or "inputs", "nested outputs", "nested inputs", "none": how the config lists them
    num_aux_layers: int = 3
    embedding: str | None = None  # "own" or "copy"
    output: str | None = "reduced"  # or "own", "copy"
    width: int | None = None  # where it is not the target's
    biased: tuple = ()  # endings of the projections' names
    norms: tuple = ()  # of "all aux", "each aux", "residual", "output", "heads"
    rope_base: float = 10000.0
    rope_slowdown: float = 1.0
    windows: tuple = (None,)  # one for each layer


_QKV = ("q_proj", "k_proj", "v_proj")
_SPECFORGE = {"architectures": ["LlamaForCausalLMEagle3"]}
_LAYOUTS = {
    "eagle": Layout("eagle", pickled=True, aux_layers="none", embedding="copy", output=None, biased=("fc",)),
    "eagle, no bias": Layout(
        "eagle", {"bias": False}, {"rope_theta": 500}, aux_layers="none", output=None, rope_base=500
    ),
    "eagle, two layers, qkv bias": Layout(
        "eagle",
        decoder={"qkv_bias": True, "model_type": "qwen2", "sliding_window": 4, "use_sliding_window": False},
        aux_layers="none",
        embedding="own",
        output=None,
        biased=("fc", *_QKV),
        windows=(None, None),
    ),
    "eagle3": Layout("flat", {"tie_word_embeddings": True}, pickled=True),
    "eagle3, narrower": Layout("flat", decoder={"num_key_value_heads": 1, "head_dim": 10}, embedding="own", width=30),
    "eagle3, no aux layers": Layout("flat", _SPECFORGE, aux_layers="none", output=None),
    "specforge": Layout(
        "flat",
        _SPECFORGE,
        {"rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 2.0}, "model_type": "qwen3"},
        aux_layers="nested outputs",
        embedding="copy",
        rope_base=300,
        rope_slowdown=2,
    ),
    "nested layer_ids, the target's model_type": Layout(
        "flat", _SPECFORGE, {"model_type": "phi3"}, aux_layers="nested layer_ids", output="own"
    ),
    "specforge, nested inputs": Layout(
        "flat",
        {**_SPECFORGE, "eagle_config": {"norm_before_fc": True}},
        {"attention_bias": True},
        aux_layers="nested inputs",
        output="own",
        biased=(*_QKV, "o_proj"),
        norms=("all aux",),
    ),
    "speculators": Layout("speculators", embedding="own"),
    "speculators, qwen3, window": Layout(
        "speculators",
        {"norm_before_residual": True, "norm_before_fc": True},
        {
            "model_type": "qwen3",
            "head_dim": 16,
            "sliding_window": 7,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        aux_layers="inputs",
        norms=("residual", "all aux", "heads"),
        windows=(7, None),
    ),
    "speculators, two aux layers, both norms": Layout(
        "speculators",
        {"norm_before_fc": True, "fc_norm": True},
        {"mlp_bias": True},
        aux_layers="inputs",
        num_aux_layers=2,
        output="copy",
        biased=("gate_proj", "up_proj", "down_proj"),
        norms=("all aux", "each aux"),
    ),
    "surefoot": Layout(
        "speculators",
        {"fc_norm": True, "norm_before_residual": True, "norm_output": True, "surefoot_format_version": 1},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 2000.0}},
        aux_layers="inputs",
        norms=("each aux", "residual", "output"),
        rope_base=2000,
    ),
}
LAYOUTS = tuple(_LAYOUTS)


def deep_target(vocab_size, **settings):
    """Deep enough for the default aux layers."""
    return tiny.random_model(vocab_size, num_hidden_layers=DEPTH, **settings)


def save_head(folder, layout, target_model):
    """Saves a head with random weights, and returns its speculative_config and its oracle.

    Where the target is too shallow for the default aux layers, the speculative_config names others.
    """
    layout = _LAYOUTS[layout]
    depth = target_model.config.num_hidden_layers
    speculative = {"method": "eagle" if layout.family == "eagle" else "eagle3", "model": str(folder)}
    aux_layers = _aux_layers(layout, depth)
    if layout.aux_layers == "default" and depth <= 6:
        speculative[AUX_LAYERS_KEY] = aux_layers

    target = target_model.config
    decoder = {
        "model_type": "llama",
        "vocab_size": target.vocab_size,
        "hidden_size": layout.width or target.hidden_size,
        "intermediate_size": 52,
        "num_hidden_layers": len(layout.windows),
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 16,  # which must not limit the context
        "rms_norm_eps": EPS,
        **layout.decoder,
    }
    weights = _weights(layout, decoder, target_model)
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(_config(layout, decoder, weights, aux_layers, target)))
    first = "midlayer." if layout.family == "flat" else "layers.0."
    named = {name.replace("layers.0.", first): weight for name, weight in weights.items()}
    if layout.pickled:
        torch.save(named, Path(folder, "pytorch_model.bin"))
    else:
        save_file(named, Path(folder, "model.safetensors"))
    return speculative, Oracle(layout, decoder, weights, aux_layers, target_model)


def _aux_layers(layout, depth):
    """The target's layers whose inputs the head reads, or None if it reads only the final output."""
    if layout.aux_layers == "none":
        return None
    if layout.aux_layers == "default":
        return [2, depth // 2, depth - 3] if depth > 6 else [0, 1, depth]
    if layout.aux_layers == "nested outputs":
        return [min(3, depth), max(2, depth - 2), depth]
    if layout.aux_layers == "nested layer_ids":
        return [1, 0, depth - 1]
    if depth > 3:
        return [0, depth // 2, depth][-layout.num_aux_layers :]
    return [0, depth, 1][: layout.num_aux_layers]


def _config(layout, decoder, weights, aux_layers, target):
    if layout.family == "speculators":
        config = {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "speculators_config": {"algorithm": "eagle3", "verifier": {"name_or_path": "maker/Tiny-1B-Instruct"}},
            "target_hidden_size": None,
            "transformer_layer_config": decoder,
        }
    else:
        config = {"architectures": ["LlamaForCausalLM"], **decoder}
    config |= layout.config
    if "d2t" in weights:
        config["draft_vocab_size"] = len(weights["d2t"])
    if layout.width:
        config["target_hidden_size"] = target.hidden_size
    if layout.aux_layers == "inputs":
        config[AUX_LAYERS_KEY] = aux_layers
    elif layout.aux_layers.startswith("nested"):
        ids = [layer - 1 for layer in aux_layers] if layout.aux_layers == "nested outputs" else aux_layers
        key = "layer_ids" if layout.aux_layers == "nested layer_ids" else AUX_LAYERS_KEY
        config["eagle_config"] = {**config.get("eagle_config", {}), key: ids, "use_aux_hidden_state": True}
    elif layout.aux_layers == "none" and layout.family != "eagle":
        config["eagle_config"] = {"use_aux_hidden_state": False}
    return config


def _weights(layout, decoder, target_model):
    generator = torch.Generator().manual_seed(7)
    weights = {}
    vocab = decoder["vocab_size"]
    width = decoder["hidden_size"]
    inner = decoder["intermediate_size"]
    head_dim = decoder.get("head_dim", width // decoder["num_attention_heads"])
    queries = decoder["num_attention_heads"] * head_dim
    keys = decoder["num_key_value_heads"] * head_dim
    target_width = target_model.config.hidden_size
    is_eagle3 = layout.family != "eagle"

    def projection(name, outputs, inputs):
        weights[f"{name}.weight"] = torch.randn(outputs, inputs, generator=generator) / math.sqrt(inputs)
        if name.endswith(layout.biased):
            weights[f"{name}.bias"] = torch.randn(outputs, generator=generator) / 4

    def norm(name, size):
        weights[f"{name}.weight"] = 1 + torch.randn(size, generator=generator) / 4

    for index in range(len(layout.windows)):
        layer = f"layers.{index}"
        for part, outputs in zip(_QKV, (queries, keys, keys), strict=True):
            projection(f"{layer}.self_attn.{part}", outputs, 2 * width if is_eagle3 and index == 0 else width)
        projection(f"{layer}.self_attn.o_proj", width, queries)
        projection(f"{layer}.mlp.gate_proj", inner, width)
        projection(f"{layer}.mlp.up_proj", inner, width)
        projection(f"{layer}.mlp.down_proj", width, inner)
        norm(f"{layer}.post_attention_layernorm", width)
        if is_eagle3 or index > 0:
            norm(f"{layer}.input_layernorm", width)
        if "heads" in layout.norms:
            norm(f"{layer}.self_attn.q_norm", head_dim)
            norm(f"{layer}.self_attn.k_norm", head_dim)
    if is_eagle3:
        norm("layers.0.hidden_norm", width)
        norm("norm", width)
    else:
        projection("fc", width, 2 * width)
    if layout.aux_layers != "none":
        projection("fc", width, layout.num_aux_layers * target_width)
    if "all aux" in layout.norms:
        norm("input_norm", layout.num_aux_layers * target_width)
    if "each aux" in layout.norms:
        for layer in range(layout.num_aux_layers):
            norm(f"fc_norm.{layer}", target_width)

    if layout.embedding == "own":
        projection("embed_tokens", vocab, width)
    elif layout.embedding == "copy":
        weights["embed_tokens.weight"] = target_model.model.embed_tokens.weight.detach().clone()
    if layout.output == "own":
        projection("lm_head", vocab, width)
    elif layout.output == "copy":
        weights["lm_head.weight"] = target_model.lm_head.weight.detach().clone()
    elif layout.output == "reduced":
        ids = torch.randperm(vocab, generator=generator)[: vocab * 3 // 4].sort().values
        projection("lm_head", len(ids), width)
        weights["d2t"] = ids - torch.arange(len(ids))
        weights["t2d"] = torch.isin(torch.arange(vocab), ids)
    return weights


class Oracle:
    """A head's drafts for a float32 target. If the target pads its vocabulary, set `vocab_size` to the tokenizer's."""

    def __init__(self, layout, decoder, weights, aux_layers, target_model):
        self.aux_layers = aux_layers
        self.rope_base = layout.rope_base
        self.vocab_size = decoder["vocab_size"]
        self._layout = layout
        self._decoder = decoder
        self._target = target_model
        from_target = {
            "embed_tokens.weight": target_model.model.embed_tokens.weight,
            "lm_head.weight": target_model.lm_head.weight,
        }
        self._weights = from_target | weights

    def draft(self, tokens, count):
        """The greedy draft after the confirmed `tokens`, of which there are at least two."""
        return self.unroll(tokens, count)[0]

    @torch.no_grad()
    def unroll(self, tokens, count):
        """The draft, and [len(tokens) - 2 + count, vocab] logits, whose row i is for token i + 2."""
        features = self._features(tokens[:-1])
        drafts = []
        logits = None
        for _ in range(count):
            hidden = self._hidden(torch.tensor([*tokens[1:], *drafts]), features)
            logits = self._logits(hidden)
            drafts.append(int(logits[-1].argmax()))
            fed_back = self._norm("norm", hidden) if "output" in self._layout.norms else hidden
            features = torch.cat([features, fed_back[-1:]])
        return drafts, logits

    def _features(self, tokens):
        model = self._target.model
        before_norm = []
        hook = model.norm.register_forward_pre_hook(lambda _, inputs: before_norm.append(inputs[0]))
        output = model(torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
        hook.remove()
        if self.aux_layers is None:
            return output.last_hidden_state[0]
        layer_inputs = [*output.hidden_states[:-1], *before_norm]  # transformers' last one is already normed
        x = torch.cat([layer_inputs[layer][0] for layer in self.aux_layers], dim=1)
        if "all aux" in self._layout.norms:
            x = self._norm("input_norm", x)
        if "each aux" in self._layout.norms:
            parts = x.chunk(len(self.aux_layers), dim=1)
            x = torch.cat([self._norm(f"fc_norm.{layer}", part) for layer, part in enumerate(parts)], dim=1)
        return self._linear("fc", x)

    def _hidden(self, tokens, features):
        embedded = self._weights["embed_tokens.weight"][tokens]
        for index, window in enumerate(self._layout.windows):
            layer = f"layers.{index}"
            if index == 0 and self._layout.family == "eagle":
                x = layer_input = self._linear("fc", torch.cat([embedded, features], dim=1))
            elif index == 0:
                normed = self._norm(f"{layer}.hidden_norm", features)
                layer_input = torch.cat([self._norm(f"{layer}.input_layernorm", embedded), normed], dim=1)
                x = normed if "residual" in self._layout.norms else features
            else:
                layer_input = self._norm(f"{layer}.input_layernorm", x)
            x = x + self._attention(f"{layer}.self_attn", layer_input, window)
            layer_input = self._norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (self._linear(f"{layer}.mlp.{part}_proj", layer_input) for part in ("gate", "up"))
            x = x + self._linear(f"{layer}.mlp.down_proj", gate * gate.sigmoid() * up)
        return x

    def _attention(self, name, x, window):
        heads = self._decoder["num_attention_heads"]
        kv_heads = self._decoder["num_key_value_heads"]
        q, k, v = (
            self._linear(f"{name}.{part}", x).view(len(x), count, -1).transpose(0, 1)  # [heads, rows, head_dim]
            for part, count in zip(_QKV, (heads, kv_heads, kv_heads), strict=True)
        )
        if "heads" in self._layout.norms:
            q = self._norm(f"{name}.q_norm", q)
            k = self._norm(f"{name}.k_norm", k)
        visible = torch.ones(len(x), len(x), dtype=torch.bool).tril().triu(1 - (window or len(x)))
        attended = functional.scaled_dot_product_attention(
            self._apply_rope(q), self._apply_rope(k), v, visible, enable_gqa=True
        )
        return self._linear(f"{name}.o_proj", attended.transpose(0, 1).flatten(1))

    def _apply_rope(self, x):
        """RoPE as a product of complex numbers, whose real parts are each head's first half."""
        half = x.shape[2] // 2
        frequencies = self.rope_base ** (-torch.arange(half) / half) / self._layout.rope_slowdown
        angles = torch.outer(torch.arange(x.shape[1]).float(), frequencies)
        rotated = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
        return torch.cat([rotated.real, rotated.imag], dim=2)

    def _logits(self, hidden):
        drafted = self._linear("lm_head", hidden if self._layout.family == "eagle" else self._norm("norm", hidden))
        logits = torch.full((len(hidden), self._decoder["vocab_size"]), -math.inf)
        logits[:, self._weights.get("t2d", slice(None))] = drafted
        return logits[:, : self.vocab_size]

    def _linear(self, name, x):
        return x @ self._weights[f"{name}.weight"].T + self._weights.get(f"{name}.bias", 0)

    def _norm(self, name, x):
        return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * self._weights[f"{name}.weight"]
