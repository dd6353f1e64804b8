"""Tiny random models, saved as transformers saves real ones."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EOS = 1
PET = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
# Every value is bounded, so even a random model finishes it.
SMALL_PET = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 30},
        "tags": {"type": "array", "items": {"enum": ["a", "b", "é"]}, "maxItems": 3},
    },
    "required": ["name", "age"],
}
_TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}\n{% endfor %}<s>assistant: "
_CORPUS = ['{"name": "the cat", "age": 4, "tags": ["a", "b"]}', "red green blue, the cat sat on the mat"]


def byte_tokenizer(size=301, corpus=_CORPUS, split=True):
    """Every byte and a few merges. The size is odd on purpose: no kernel's width divides it."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(corpus, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=_TEMPLATE
    )


def letter_tokenizer():
    """Four tokens: a, the end, b and c."""
    core = Tokenizer(models.BPE({"a": 0, "</s>": EOS, "b": 2, "c": 3}, []))
    core.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


def random_model(vocab_size, family="llama", seed=0, sharpness=0.25, **settings):
    sizes = {"hidden_size": 48, "intermediate_size": 76, "num_attention_heads": 4, "num_key_value_heads": 2}
    basics = {"num_hidden_layers": 2, "max_position_embeddings": 256, "bos_token_id": 0, "eos_token_id": EOS}
    config = transformers.AutoConfig.for_model(family, **{"vocab_size": vocab_size, **sizes, **basics, **settings})
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():  # the usual start would leave biases 0 and norms 1
            weight.normal_(1 if "norm" in name else 0, sharpness)
    return model


def blurred(model, amount):
    """The same model, disturbed: a drafter that is often right and often wrong."""
    torch.manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=amount)
    return model


def save(folder, model, tokenizer, **options):
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)
    return str(folder)


def drafting(model, length=5, **more):
    """With a length of None it tunes itself, and then seldom drafts for a model this small."""
    return {"method": "draft_model", "model": model, "num_speculative_tokens": length, **more}


def ngram(length=5, **more):
    return {"method": "ngram", "num_speculative_tokens": length, "prompt_lookup_min": 1, **more}


def user(text):
    return [{"role": "user", "content": text}]


def reply_of(results):
    [result] = results
    [output] = result.outputs
    return output


def is_empty(llm):
    scheduler = llm._engine.scheduler
    return not llm._engine.is_busy and scheduler.pool.free == scheduler.pool.size


def following(script):
    """A logits processor under which the model writes these tokens."""

    def processor(logits, prefixes):
        for row, written in enumerate(prefixes.output_lengths.tolist()):
            if written < len(script):
                logits[row, script[written]] += 1000
        return logits

    return processor
