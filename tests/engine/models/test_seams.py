"""A model family and a weight format can each be added without touching anything else."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

from surefoot import LLM
from surefoot.engine.models import registry
from surefoot.engine.models.families.llama import Llama
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.source import WeightSource
from surefoot.kernels.quantization import INT8, quantize
from tests.helpers import internals, tiny
from tests.helpers.logits import target_logits

TOKENS = torch.arange(40, 80)


class Granite(Llama):
    """With its multipliers set to Llama's values, this family has Llama's layers."""

    family_name = "Granite"


@torch.no_grad()
def test_a_family_is_a_class_and_a_line_in_the_registry(tmp_path, tokenizer, monkeypatch):
    model = tiny.random_model(len(tokenizer), "granite", attention_multiplier=12**-0.5)
    folder = tiny.save(tmp_path, model, tokenizer)
    assert not Checkpoint(folder).is_native

    monkeypatch.setitem(registry.FAMILIES, "granite", Granite)
    assert isinstance(Checkpoint(folder).architecture, Granite)
    assert registry.family_names().endswith(" and Granite")
    assert_close(target_logits(LLM(folder), TOKENS, 23), model(TOKENS[None]).logits[0], atol=2e-4, rtol=0)


class Int8Source(WeightSource):
    """A weight format whose matrices are stored quantized."""

    def __init__(self, model):
        weights = model.state_dict()
        self._tensors = {name: quantize(w, INT8) if w.ndim == 2 else w for name, w in weights.items()}
        super().__init__("int8 model", self._tensors)

    @property
    def nbytes(self):
        return sum(tensor.shape.numel() for tensor in self._tensors.values())

    def load(self, name):
        return self._tensors[name]


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_a_source_of_quantized_matrices_needs_no_new_kernel(tmp_path, tokenizer, monkeypatch, kernels, quantization):
    model = tiny.random_model(len(tokenizer) + 3, "qwen2", tie_word_embeddings=True)
    folder = tiny.save(tmp_path, model, tokenizer)
    expected = target_logits(LLM(folder, kernels=kernels, quantization="int8"), TOKENS, 23)

    monkeypatch.setattr(Checkpoint, "_open_weights", lambda _: Int8Source(model))
    llm = LLM(folder, kernels=kernels, quantization=quantization)
    assert target_logits(llm, TOKENS, 23).equal(expected)
    assert internals.target_model(llm).lm_head is internals.target_model(llm).embedding


def test_block_bytes_follow_from_each_layers_cache_spec(target):
    llm = LLM(target, kernels="reference")
    model = internals.target_model(llm)
    kernels = internals.device_state(llm).kernels
    specs = [layer.mixer.cache_spec for layer in model.stack.layers]
    layer_bytes = 16 * 2 * 2 * 12 * 4  # tokens, a key and a value, KV heads, head_dim, float32
    assert [spec.cost(kernels).block_bytes for spec in specs] == [layer_bytes, layer_bytes]
    assert model.cache_cost.block_bytes == 2 * layer_bytes
    assert dataclasses.replace(specs[0], dtype=torch.bfloat16).cost(kernels).block_bytes == layer_bytes // 2
