"""Heads with random weights that their makers' own code saves and runs, without any cache.

An oracle's `logits(text, draft)` is the head's output for the token after a confirmed text and some draft tokens: its
logits by the target's ids, and its own estimate of acceptance or None.
"""

import functools
import json
import math
import sys
from pathlib import Path
from typing import ClassVar
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from surefoot.engine.models.generated import heads
from surefoot.engine.models.generated.tiny_models import randomize

STD = 0.2
BLOCK = 4
WINDOW = 9
MASK_TOKEN = 7
PADDING = 8  # rows of a target's embedding that no token has, and that DFlash2 must not take as candidates


@functools.cache
def import_speculators():
    """Without the packages that only its data loaders use, as their pins conflict with ours."""
    for name in ("datasets", "hs_connectors"):
        sys.modules[name] = mock.MagicMock()
    try:
        return pytest.importorskip("speculators", reason="`make install` adds it")
    finally:
        del sys.modules["datasets"]


@torch.no_grad()
def aux_states(target, tokens, layers):
    """[1, tokens, layers * hidden]: what enters these layers, where the last id is what enters the final norm."""
    last = []
    norm = getattr(target.model, "norm", None) or target.model.embedding_norm
    with norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
        states = [*target(torch.tensor([tokens]), output_hidden_states=True).hidden_states[:-1], last[0]]
    return torch.cat([states[layer] for layer in layers], dim=2)


def layer_settings(target, **settings):
    sizes = {"vocab_size": target.config.vocab_size, "hidden_size": target.config.hidden_size, "intermediate_size": 52}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16, "num_hidden_layers": 2}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 700.0}, "max_position_embeddings": 16}
    return sizes | heads | rope | settings


def edit_config(folder, change):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def edit_weights(folder, change):
    path = Path(folder, "model.safetensors")
    weights = change({name: weight.clone() for name, weight in load_file(path).items()})
    save_file({name: weight.contiguous() for name, weight in weights.items() if weight is not None}, path)


class ZLab:
    """DFlash and DFlash2, by the `dflash` package."""

    def __init__(self, target, is_dflash2=False, options=(), **settings):
        model = pytest.importorskip("dflash.model", reason="`make install` adds it")
        options = {"mask_token_id": MASK_TOKEN, "target_layer_ids": [0, 1], **dict(options)}
        if is_dflash2:
            options |= {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 10, "selector_top_k": 5}
        config = transformers.Qwen3Config(
            **layer_settings(target, **settings),
            block_size=BLOCK,
            num_target_layers=target.config.num_hidden_layers,
            dflash_config={key: value for key, value in options.items() if value is not None},
        )
        torch.manual_seed(0)
        self.head = randomize((model.DFlash2DraftModel if is_dflash2 else model.DFlashDraftModel)(config).eval(), STD)
        self.target = target
        self.embedding_scale = options.get("input_embedding_scale", 1)

    def save(self, folder):
        self.head.save_pretrained(folder)
        edit_weights(
            folder, lambda weights: {name.replace("codebook.weight", "codebook"): w for name, w in weights.items()}
        )
        return {"model": str(folder)}

    @torch.no_grad()
    def logits(self, text, draft, allowed=None):
        head = self.head
        block = torch.tensor([[text[-1], *[head.mask_token_id] * (BLOCK - 1)]])
        hidden = head(
            position_ids=torch.arange(len(text) - 1 + BLOCK)[None],
            noise_embedding=self.target.get_input_embeddings().weight[block] * self.embedding_scale,
            target_hidden=aux_states(self.target, text[:-1], [layer + 1 for layer in head.target_layer_ids]),
        )[:, 1 + len(draft), None]
        logits = head.compute_logits(hidden, self.target.lm_head)
        if not hasattr(head, "candidate_selector"):
            return logits[0, 0], None
        logits[..., -PADDING:] = -math.inf
        if allowed is not None:
            logits = logits.masked_fill(~allowed, -math.inf)
        scores = []
        with mock.patch("dflash.model.torch.argmax", lambda x, dim: scores.append(x) or x.argmax(dim)):
            _, candidates, _ = head.candidate_selector.select(hidden, logits, torch.tensor([*text, *draft][-1:]), 0)
        return torch.full_like(logits[0, 0], -math.inf).scatter(0, candidates[0, 0], scores[0][0]), None


class MuseGlimmer:
    """By transformers. Its window is longer than any text here."""

    def __init__(self, target):
        settings = layer_settings(target, block_size=BLOCK, mask_token_id=MASK_TOKEN, target_layer_ids=[0, 1])
        del settings["vocab_size"]
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model("muse_glimmer_assistant", **settings)
        self.head = randomize(transformers.MuseGlimmerAssistantModel(config).eval(), STD)
        self.target = target

    def save(self, folder):
        self.head.save_pretrained(folder)
        return {"model": str(folder)}

    @torch.no_grad()
    def logits(self, text, draft):
        block = self.target.get_input_embeddings().weight[torch.tensor([[text[-1], *[MASK_TOKEN] * (BLOCK - 1)]])]
        no_masks = {"sliding_attention": None}
        hidden = self.head(block, aux_states(self.target, text[:-1], [1, 2]), no_masks).last_hidden_state
        return self.target.lm_head(hidden[0, 1 + len(draft)]), None


class Speculators:
    """A DFlash, DSpark, DFlash2 or EAGLE-3 head, by the speculators library."""

    def __init__(self, head, target):
        self.head = head.eval()
        self.target = target

    @classmethod
    def load(cls, folder, target):
        speculators = import_speculators()
        config = speculators.SpeculatorModelConfig.from_pretrained(folder)
        config.transformer_layer_config._attn_implementation = "eager"
        return cls(speculators.SpeculatorModel.from_pretrained(folder, config=config).float(), target)

    @classmethod
    def random(cls, target, kind, draft_vocab_size=None, layers=(), **options):
        speculators = import_speculators()
        vocab_size = target.config.vocab_size
        config = speculators.SpeculatorModelConfig.registry[kind](
            transformer_layer_config=transformers.Qwen3Config(
                **layer_settings(target, **dict(layers)), attn_implementation="eager"
            ),
            draft_vocab_size=draft_vocab_size or vocab_size,
            block_size=BLOCK,
            aux_hidden_state_layer_ids=[0, 2, 1],
            mask_token_id=MASK_TOKEN,
            **options,
        )
        torch.manual_seed(0)
        head = speculators.SpeculatorModel.registered_model_class_from_config(config)(config)
        randomize(head, STD)
        head.embed_tokens.weight.data = target.get_input_embeddings().weight.data.clone()
        if draft_vocab_size:
            ids = torch.randperm(vocab_size)[:draft_vocab_size].sort().values
            head.load_vocab_mappings(torch.isin(torch.arange(vocab_size), ids), ids - torch.arange(len(ids)))
        else:
            head.lm_head.weight.data = target.lm_head.weight.data.clone()
        return cls(head, target)

    def save(self, folder):
        self.head.save_pretrained(folder)
        return {"model": str(folder)}

    @torch.no_grad()
    def logits(self, text, draft):
        head = self.head
        if head.config.speculators_model_type == "eagle3":
            return self._by_target_ids(self._eagle_logits(text, draft)), None
        tokens = torch.tensor([[*text, *[0] * head.block_size]])  # an anchor must have a block's room after it
        aux = aux_states(self.target, tokens[0].tolist(), head.target_layer_ids)
        is_anchor = (torch.arange(tokens.shape[1]) == len(text) - 1)[None]
        last = torch.zeros(*tokens.shape, head.hidden_size)
        hidden, logits, *_ = head._backbone_forward(aux, tokens, is_anchor, last, tokens * 0, max_anchors=1)
        row = len(draft) + (not head.config.sample_from_anchor)
        hidden, logits = hidden[:, row, None], logits[:, row, None]
        previous = torch.tensor([[*text, *draft][-1:]])
        if getattr(head, "markov_head", None) is not None:
            logits = logits + head.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)
        if hasattr(head, "candidate_selector"):
            logits[..., -PADDING:] = -math.inf
            candidates, scores = head.candidate_selector.select(logits, hidden, previous)
            logits = torch.full_like(logits, -math.inf).scatter(2, candidates, scores)
        if getattr(head, "confidence_head", None) is None:
            return self._by_target_ids(logits[0, 0]), None
        if head.config.confidence_head_with_markov:
            hidden = torch.cat([hidden, head.markov_head.prev_embeddings(previous)], dim=2)
        return self._by_target_ids(logits[0, 0]), head.confidence_head(hidden).sigmoid().item()

    def _eagle_logits(self, text, draft):
        """Its training pass is fed the true tokens, so the draft is given as the text's continuation."""
        tokens = [*text, *draft]
        aux = aux_states(self.target, tokens[:-1], self.head.config.eagle_aux_hidden_state_layer_ids)
        shifted = torch.tensor([tokens[1:]])
        steps = []
        with self.head.lm_head.register_forward_hook(lambda _, inputs, logits: steps.append(logits)):
            self.head(aux, shifted, shifted * 0, ttt_steps=1 + len(draft))
        return steps[-1][0, len(text) - 2]

    def _by_target_ids(self, logits):
        if self.head.d2t is None:
            return logits
        ids = self.head.d2t + torch.arange(len(logits))
        return torch.full((self.head.verifier_vocab_size,), -math.inf).scatter(0, ids, logits)


class Mtp:
    """Qwen3.5's head, by speculators' MTP layer."""

    NAMES: ClassVar = {
        "fc": "input_proj",
        "pre_fc_norm_embedding": "token_layernorm",
        "pre_fc_norm_hidden": "hidden_layernorm",
        "norm": "final_layernorm",
    }

    def __init__(self, target):
        import_speculators()
        from speculators.models.mtp.model_definitions import mtp_model_classes

        self.target = target
        self.layer = mtp_model_classes[target.config.model_type].first_layer_class(target.config).eval()
        weights = {}
        for name, weight in heads.mtp_weights(target).items():
            module = name.removeprefix("mtp.").removesuffix(".weight")
            weights[f"{self.NAMES[module]}.weight" if module in self.NAMES else name.removeprefix("mtp.layers.0.")] = (
                weight
            )
        self.layer.load_state_dict(weights)

    @torch.no_grad()
    def logits(self, text, draft):
        model = self.target.model
        features = model(torch.tensor([text[:-1]])).last_hidden_state
        for length in range(len(text), len(text) + len(draft) + 1):
            embedded = model.embed_tokens(torch.tensor([[*text, *draft][1:length]]))
            rope = model.rotary_emb(embedded, torch.arange(length - 1).expand(3, 1, -1))
            causal = torch.full((1, 1, length - 1, length - 1), -math.inf).triu(1)
            output = self.layer(features, embedded, causal, position_embeddings=rope)[:, -1:]
            features = torch.cat([features, output], dim=1)
        return self.target.lm_head(output[0, 0]), None


class Assistant:
    """Gemma 4's, by transformers."""

    def __init__(self, target, num_centroids=0):
        self.target = target
        self.head = heads.random_assistant(target, num_centroids)

    def save(self, folder):
        return {"model": heads.save_assistant(folder, self.head)["model"]}

    @torch.no_grad()
    def logits(self, text, draft):
        output = self.target.model(torch.tensor([text[:-1]]), return_shared_kv_states=True)
        shared = dict(output.shared_kv_states)
        window = self.target.config.sliding_window  # as in the target's cache, after a step without drafts
        shared["sliding_attention"] = tuple(states[:, :, -window:] for states in shared["sliding_attention"])
        features = output.last_hidden_state[:, -1:]
        for token in [text[-1], *draft]:
            inputs = torch.cat([self.target.get_input_embeddings()(torch.tensor([[token]])), features], dim=2)
            step = self.head(
                inputs_embeds=inputs, position_ids=torch.tensor([[len(text) - 1]]), shared_kv_states=shared
            )
            features = step.last_hidden_state
        return step.logits[0, 0], None
