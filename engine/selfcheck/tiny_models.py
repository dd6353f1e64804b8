"""Tiny random models, saved as transformers saves real ones."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

EOS = 1
_TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}\n{% endfor %}<s>assistant: "
_CORPUS = ('{"name": "the cat", "age": 4, "tags": ["a", "b"]}', "red green blue, the cat sat on the mat")


def byte_tokenizer(size: int = 301, corpus: Sequence[str] = _CORPUS, split: bool = True) -> Any:
    """Every byte and a few merges. The size is odd on purpose: no kernel's width divides it."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(corpus, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=_TEMPLATE
    )


def random_model(
    vocab_size: int, family: str = "llama", seed: int = 0, sharpness: float = 0.25, **settings: Any
) -> Any:
    sizes = {"hidden_size": 48, "intermediate_size": 76, "num_attention_heads": 4, "num_key_value_heads": 2}
    basics = {"num_hidden_layers": 2, "max_position_embeddings": 256, "bos_token_id": 0, "eos_token_id": EOS}
    config = transformers.AutoConfig.for_model(family, **{"vocab_size": vocab_size, **sizes, **basics, **settings})
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():  # the usual start would leave biases 0 and norms 1
            weight.normal_(1 if "norm" in name else 0, sharpness)
    return model


def blurred(model: Any, amount: float) -> Any:
    """The same model, disturbed: a drafter that is often right and often wrong."""
    torch.manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=amount)
    return model


def save(folder: Path, model: Any, tokenizer: Any, **options: Any) -> str:
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_head(folder: Path, model: Any, method: str) -> dict[str, Any]:
    """An EAGLE head that is made of the model's first layer. Returns its speculative_config."""
    speculative: dict[str, Any] = {"method": method, "model": str(folder)}
    config, width = model.config.to_dict() | {"num_hidden_layers": 1}, model.config.hidden_size
    layer = {name: weight.clone() for name, weight in model.model.layers[0].state_dict().items()}
    if method == "eagle":
        del layer["input_layernorm.weight"]
        weights = {f"layers.0.{name}": weight for name, weight in layer.items()}
        weights |= {"fc.weight": torch.eye(width, 2 * width) + 0.01, "fc.bias": torch.zeros(width)}
    else:
        for name in (f"self_attn.{part}_proj.weight" for part in "qkv"):
            layer[name] = torch.cat([layer[name], layer[name] / 8], dim=1)
        weights = {f"midlayer.{name}": weight for name, weight in layer.items()}
        weights |= {"midlayer.hidden_norm.weight": torch.ones(width), "norm.weight": torch.ones(width)}
        kept = torch.arange(0, model.config.vocab_size, 2)
        weights |= {"fc.weight": torch.eye(width, 3 * width), "lm_head.weight": model.lm_head.weight.detach()[kept]}
        weights |= {"d2t": kept - torch.arange(len(kept)), "t2d": torch.arange(model.config.vocab_size) % 2 == 0}
        config["draft_vocab_size"] = len(kept)
        speculative["eagle_aux_hidden_state_layer_ids"] = [0, 1, 2]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return speculative
