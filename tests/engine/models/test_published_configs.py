"""Published configs build their models without weights, or are refused by name.

SUREFOOT_MODEL_CONFIGS names a folder of them, each as ORG--MODEL.json.
"""

import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from surefoot import ModelError
from surefoot.engine.models.decoder import Decoder
from surefoot.engine.models.layers.cache import CacheUse
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.source import WeightSource
from surefoot.engine.models.weights.text_part import text_names
from surefoot.engine.startup.model_loader import check_can_run
from surefoot.kernels.reference.ops import ReferenceKernels

FOLDER = os.environ.get("SUREFOOT_MODEL_CONFIGS")
PATHS = sorted(Path(FOLDER).glob("*.json")) if FOLDER else []
REFUSED = {"nemotron_h": "NemotronHForCausalLM.*recurrent state"}
ON_THE_TRANSFORMERS_BACKEND = {"deepseek_v3"}
META = torch.device("meta")


class Shapes(WeightSource):
    """The tensors of transformers' own model, without their values."""

    nbytes = 0

    def __init__(self, checkpoint):
        config = checkpoint.config
        is_multimodal = checkpoint.text_config is not config
        auto_class = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
        with META:
            tensors = auto_class.from_config(config).state_dict()
        self._tensors = {name: tensors[stored_name] for name, stored_name in text_names(tensors).items()}
        if config.tie_word_embeddings:
            del self._tensors["lm_head.weight"]
        super().__init__(checkpoint.name, self._tensors)

    def load(self, name):
        tensor = self._tensors[name]
        return torch.ones(1) if name.endswith("layer_scalar") else tensor


class FirstExperts(ReferenceKernels):
    """Reads one routed expert and any shared one, as reading 10,000 of one shape would show no more."""

    def experts(self, spec):
        return [spec.read_expert(expert) for expert in (spec.held[0], spec.held[-1])]


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_a_config_builds_or_is_refused_by_name(tmp_path, tokenizer, path):
    shutil.copy(path, tmp_path / "config.json")
    tokenizer.save_pretrained(tmp_path)
    checkpoint = Checkpoint(tmp_path)
    model_type = checkpoint.config.model_type
    if model_type in REFUSED:
        with pytest.raises(ModelError, match=REFUSED[model_type]):
            check_can_run(checkpoint)
        return
    check_can_run(checkpoint)
    assert checkpoint.is_native == (model_type not in ON_THE_TRANSFORMERS_BACKEND)
    if checkpoint.is_native:
        checkpoint.weights = Shapes(checkpoint)
        vocab_size = checkpoint.dims.vocab_size
        model = Decoder(checkpoint, FirstExperts(META), torch.bfloat16, vocab_size, 2048, cache_use=CacheUse(True, 16))
        assert len(model.stack.layers) == checkpoint.text_config.num_hidden_layers
        assert checkpoint.weights.unread_names() == []
