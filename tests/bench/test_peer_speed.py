"""The scripts that time a model of a published shape beside llama-bench."""

import json
import re

import pytest

from surefoot import LLM
from surefoot.bench import peer_speed, random_checkpoint
from tests.helpers import internals

TINY = {"vocab_size": 400, "hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 16, "head_dim": 16}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 1024, "num_experts": 4}
TINY |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4}


@pytest.mark.slow
@pytest.mark.parametrize("shape", random_checkpoint.SHAPES)
def test_a_random_checkpoint_is_timed_with_its_whole_lm_head(tmp_path, target, capsys, shape):
    folder = tmp_path / "model"
    random_checkpoint.save_random_checkpoint(random_checkpoint.SHAPES[shape] | TINY, target, folder)
    assert internals.target_model(LLM(folder)).vocab_size == 400

    llama_bench = tmp_path / "llama-bench"
    llama_bench.write_text(f"#!/bin/sh\necho '{json.dumps([{'avg_ts': 20.0}, {'avg_ts': 5.0}])}'\n")
    llama_bench.chmod(0o755)
    peer_speed.measure(llama_bench, folder, rounds=1)
    figures = re.findall(r"(\w+): ([\d.]+) tok/s against llama-bench's ([\d.]+), (\S+)", capsys.readouterr().out)
    assert [(name, peer) for name, _, peer, _ in figures] == [("prefill", "20.0"), ("decoding", "5.0")]
    for _, own, peer, ratio in figures:
        assert float(ratio) == pytest.approx(float(own) / float(peer), rel=0.01)
