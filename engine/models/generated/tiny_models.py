"""Tiny models with random weights, and a tokenizer for them, saved in the same formats as real ones."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

EOS = 1
_CHAT_TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}\n{% endfor %}<s>assistant: "
_CORPUS = ('{"name": "the cat", "age": 4, "tags": ["a", "b"]}', "red green blue, the cat sat on the mat")
_MODEL_CONFIG = {
    "hidden_size": 48,
    "intermediate_size": 76,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": EOS,
}


def byte_tokenizer(size: int = 301, corpus: Sequence[str] = _CORPUS, split: bool = True) -> Any:
    """A byte-level BPE tokenizer, with a few merges learnt from `corpus`. Without `split`, a merge may cross words.

    The default size is odd on purpose, so that no kernel's vector width divides it.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=_CHAT_TEMPLATE
    )


def random_model(
    vocab_size: int, family: str = "llama", seed: int = 0, sharpness: float = 0.25, **overrides: Any
) -> Any:
    """A transformers model whose `model_type` is `family`. `overrides` are fields of its config.

    `sharpness` is the standard deviation of the weights: a larger one gives more peaked distributions.
    """
    config = transformers.AutoConfig.for_model(family, **{"vocab_size": vocab_size, **_MODEL_CONFIG, **overrides})
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        # The usual initialization leaves biases at 0 and norms at 1, which would hide a kernel that ignores them.
        for name, weight in model.named_parameters():
            weight.normal_(float(weight.mean()) if "norm" in name or name.endswith("scale") else 0, sharpness)
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "expert_bias")):  # which are saved, unlike the others
                buffer.normal_(float(buffer.mean()), sharpness)
    return model


def perturb(model: Any, std: float) -> Any:
    """Adds noise to the weights in place, and returns the model: a draft model that is often right and often wrong."""
    torch.manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=std)
    return model


def save(folder: Path, model: Any, tokenizer: Any, **options: Any) -> str:
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_eagle_head(folder: Path, model: Any, method: str) -> dict[str, Any]:
    """Saves an "eagle" or "eagle3" head made from the model's first layer, and returns its speculative_config."""
    speculative_config: dict[str, Any] = {"method": method, "model": str(folder)}
    config = model.config.to_dict() | {"num_hidden_layers": 1}
    if method == "eagle":
        weights = _eagle_weights(model)
    else:
        weights = _eagle3_weights(model)
        config["draft_vocab_size"] = len(weights["d2t"])
        speculative_config["eagle_aux_hidden_state_layer_ids"] = [0, 1, 2]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return speculative_config


def _first_layer_weights(model: Any) -> dict[str, Tensor]:
    return {name: weight.clone() for name, weight in model.model.layers[0].state_dict().items()}


def _eagle_weights(model: Any) -> dict[str, Tensor]:
    hidden_size = model.config.hidden_size
    layer = _first_layer_weights(model)
    del layer["input_layernorm.weight"]  # an EAGLE-1 head has no norm before its attention
    return {
        **{f"layers.0.{name}": weight for name, weight in layer.items()},
        "fc.weight": torch.eye(hidden_size, 2 * hidden_size) + 0.01,
        "fc.bias": torch.zeros(hidden_size),
    }


def _eagle3_weights(model: Any) -> dict[str, Tensor]:
    """The head's draft vocabulary is the even token ids."""
    hidden_size = model.config.hidden_size
    vocab_size = model.config.vocab_size
    layer = _first_layer_weights(model)
    for projection in "qkv":  # an EAGLE-3 head's attention reads the embedding and the hidden state side by side
        name = f"self_attn.{projection}_proj.weight"
        layer[name] = torch.cat([layer[name], layer[name] / 8], dim=1)
    target_ids = torch.arange(0, vocab_size, 2)
    return {
        **{f"midlayer.{name}": weight for name, weight in layer.items()},
        "midlayer.hidden_norm.weight": torch.ones(hidden_size),
        "norm.weight": torch.ones(hidden_size),
        "fc.weight": torch.eye(hidden_size, 3 * hidden_size),
        "lm_head.weight": model.lm_head.weight.detach()[target_ids],
        "d2t": target_ids - torch.arange(len(target_ids)),  # the offset from each draft id to its target id
        "t2d": torch.arange(vocab_size) % 2 == 0,  # whether each target id is in the draft vocabulary
    }
