"""Files that are damaged, that hold no model, or that call for something not implemented."""

import random
import struct
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from surefoot import LLM, ModelError
from surefoot.engine.models.gguf.header import read_header
from surefoot.engine.models.weights.opening import open_checkpoint
from tests.helpers import gguf_files, tiny
from tests.helpers.gguf_files import vector

MEMORY_CAP = 150 << 20  # a little over two copies of the largest header that is read


def assert_refused(path, cause, **options):
    with pytest.raises(ModelError, match=cause) as raised:
        LLM(path, **options)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architecture": "mamba"}, "architecture 'mamba', and GGUF files run only for llama, mistral3, qwen2"),
        ({"architecture": "clip"}, "projector, not a model"),
        ({"metadata": {"general.type": "mmproj"}}, "projector, not a model"),
        ({"metadata": {"general.type": "adapter"}}, "LoRA adapter, not a model"),
        ({"metadata": {"llama.expert_shared_count": 1}}, "'expert_shared_count' = 1"),
        ({"metadata": {"llama.attention.causal": False}}, "'attention.causal' = False"),
        ({"metadata": {"llama.logit_scale": 0.5}}, "'logit_scale' = 0.5"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "RoPE of type 'longrope'"),
        ({"metadata": {"llama.rope.dimension_count": 6}}, "rope.dimension_count"),
        ({"metadata": {"llama.context_length": 2**31 - 1}}, "a context of over"),
        ({"metadata": {"llama.block_count": 2**31 - 1}}, "tensors for 2 layers"),
        ({"metadata": {"llama.attention.head_count": [4, 4]}}, r"head_count is \[4, 4\]"),
        ({"metadata": {"llama.attention.key_length": 2**30}}, "does not fit its heads"),
        ({"metadata": {"llama.feed_forward_length": 77}}, "calls for floats of shape .*; download it again"),
        ({"metadata": {"llama.embedding_length": None}}, "it has no embedding_length"),
        ({"metadata": {"tokenizer.ggml.suppress_tokens": ["a"]}}, "suppress_tokens"),
        ({"tensors": {"output.bias": vector(np.ones(296))}}, "the tensor 'output.bias'"),
        ({"tensors": {"blk.0.attn_q_norm.weight": vector(np.ones(12))}}, "the tensor 'blk.0.attn_q_norm.weight'"),
        ({"tensors": {"blk.0.attn_norm.bias": vector(np.ones(48))}}, "no place for the tensor"),
        ({"tensors": {"output_norm.bias": vector(np.ones(48))}}, "the tensor 'output_norm.bias'"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "lacks the tensor"),
        ({"tensors": {"token_embd.weight": None}}, "holds no model"),
        ({"tensors": {"output.weight": (np.zeros((296, 292), np.uint8), Type.Q8_K)}}, "has the type Q8_K"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(save, changes, cause):
    assert_refused(save(**changes), cause)


@pytest.mark.parametrize(("type_id", "name"), [(43, "F8_E4M3"), (200, "number 200")])
def test_an_unknown_type(save, type_id, name):
    path = Path(save())
    data = bytearray(path.read_bytes())
    rank_offset = data.index(b"token_embd.weight") + len("token_embd.weight")
    struct.pack_into("<I", data, rank_offset + 4 + 2 * 8, type_id)
    path.write_bytes(data)
    assert_refused(path, f"'token_embd.weight' in .* has the type {name}, .*choose another file")


def test_a_scale_that_is_not_a_number(tmp_path, tokenizer):
    rows = gguf_files.random_blocks(np.random.default_rng(0), Type.Q8_0, 296, 256)
    rows[77, :2] = 0xFF
    model = gguf_files.wide_model(len(tokenizer), num_hidden_layers=1)
    path = gguf_files.save(tmp_path / "a.gguf", model, tokenizer, tensors={"output.weight": (rows, Type.Q8_0)})
    assert_refused(path, "'output.weight' has a scale that is not a number")


def test_files_that_are_not_gguf(tmp_path, save, target):
    for content in (b"", b"version https://git-lfs.github.com/spec/v1\n"):
        (tmp_path / "other.gguf").write_bytes(content)
        assert_refused(tmp_path / "other.gguf", "not a GGUF file")
    assert_refused(tmp_path / "absent.gguf", "there is no file")
    assert_refused(save(), "has no revision", revision="main")
    assert_refused(target, "EAGLE heads are read only from", speculative_config={"method": "eagle3", "model": save()})


def test_a_file_cut_at_any_point(save):
    path = Path(save())
    data = path.read_bytes()
    header_size = min(tensor.offset for tensor in read_header(path).tensors.values())
    for size in (*range(4, 40), *range(40, header_size, 211), header_size, len(data) // 2, len(data) - 64):
        path.write_bytes(data[:size])
        with pytest.raises(ModelError, match=r"cut short.*; download it again$"):
            open_checkpoint(path)


def test_shards_that_are_missing_renamed_or_mixed(tmp_path, save):
    first = Path(save(split_max_tensors=8))
    second = tmp_path / "tiny-00002-of-00003.gguf"
    assert_refused(second.rename(tmp_path / "renamed.gguf"), "is shard 2 of 3")
    assert_refused(first, "the shard '.*tiny-00002-of-00003.gguf' is missing")
    assert_refused(f"{tmp_path}:tiny", "lacks the shard 'tiny-00002-of-00003.gguf'")
    save("other.gguf", split_max_tensors=7)
    (tmp_path / "other-00002-of-00003.gguf").rename(second)
    assert_refused(first, "do not belong together")


def damaged(rng, data, header_size):
    """Overwrites a byte, a word or a run of the header. The two ends hold most of its counts and sizes."""
    start = rng.choice([rng.randrange(4, 700), rng.randrange(4, header_size), header_size - rng.randrange(1, 1300)])
    patch = rng.choice(
        [
            bytes([rng.randrange(256)]),
            bytes([data[start] ^ 1 << rng.randrange(8)]),
            struct.pack("<Q", 2 ** rng.randrange(64) - 1),
            bytes(rng.choice([4, 8, 4096])),
            rng.randbytes(16),
        ]
    )
    return data[:start] + patch + data[start + len(patch) :]


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_damaged_header_loads_or_gets_one_line_in_little_memory(save):
    path = Path(save())
    data = path.read_bytes()
    header_size = min(tensor.offset for tensor in read_header(path).tensors.values())
    assert open_checkpoint(path).architecture  # imports what it needs, before memory is counted
    rng = random.Random(0)
    refusals = []
    tracemalloc.start()
    try:
        for _ in range(300):
            with path.open("wb") as file:
                file.write(damaged(rng, data, header_size))
                file.truncate(1 << 30)  # zeros that take no disk, and in which a wrong count finds room
            try:
                checkpoint = open_checkpoint(path)
                assert checkpoint.architecture.num_layers == 2
            except ModelError as error:
                refusals.append(str(error))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < MEMORY_CAP
    assert len(refusals) > 200
    assert all("\n" not in line and len(line) < 500 and "; " in line for line in refusals)


def test_a_drafter_with_other_tokens(tmp_path, target):
    tokenizer = tiny.byte_tokenizer(corpus=["quite other words make quite other merges, as many as there are"] * 2)
    path = gguf_files.save(tmp_path / "a.gguf", tiny.random_model(len(tokenizer)), tokenizer)
    assert_refused(target, "has another tokenizer", speculative_config=tiny.drafting(path))
