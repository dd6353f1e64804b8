"""Tiny models with random weights, and a tokenizer for them, saved in the same formats as real ones."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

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
    return randomize(transformers.AutoModelForCausalLM.from_config(config).eval(), sharpness)


def randomize(model: Any, sharpness: float) -> Any:
    """Draws every weight anew. The usual biases of 0 and norms of 1 would hide a kernel that ignores them."""
    with torch.no_grad():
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
