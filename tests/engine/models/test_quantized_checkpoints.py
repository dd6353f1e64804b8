"""Quantized safetensors checkpoints, against their dequantized weights and transformers' logits on those."""

import json
import re
import shutil
from functools import partial
from itertools import count

import pytest
import torch
from torch.testing import assert_close

from surefoot import LLM, ModelError, SamplingParams
from surefoot.engine.models.weights.hub import HubError
from surefoot.engine.models.weights.opening import open_checkpoint, open_weights
from surefoot.engine.models.weights.quantized.source import with_quantized_layers
from surefoot.engine.models.weights.safetensors_source import SafetensorsSource
from surefoot.kernels.quantization import Offset, QuantizedMatrix
from tests import ON_GPU
from tests.helpers import mock_hub, tiny
from tests.helpers.logits import target_logits
from tests.helpers.quantized_checkpoints import (
    AWQ,
    FP8,
    GPTQ,
    compressed_tensors,
    dense_model,
    edit_json,
    edit_tensors,
    pack_awq,
    pack_fp8,
    pack_gptq,
    pack_modelopt_nvfp4,
    save_quantized,
)

WHOLE = 1 << 20
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32}
DESC_ACT = GPTQ | {"desc_act": True}, partial(pack_gptq, order_seed=0)
SEEDS = count()
FORMATS = {
    "awq": (AWQ, pack_awq),
    "awq, partial groups": (AWQ | {"group_size": 128, "version": "GEMM"}, partial(pack_awq, group_size=128)),
    "gptq": (GPTQ, pack_gptq),
    "gptq, symmetric": (GPTQ | {"sym": True}, partial(pack_gptq, symmetric=True)),
    "gptq, 8 bits": (GPTQ | {"bits": 8}, partial(pack_gptq, bits=8)),
    "gptq, 2 bits": (GPTQ | {"bits": 2}, partial(pack_gptq, bits=2)),
    "gptq, one group": (GPTQ | {"group_size": -1}, partial(pack_gptq, group_size=WHOLE)),
    "gptq, groups of 96": (GPTQ | {"group_size": 96}, partial(pack_gptq, group_size=96)),
    "gptq v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, partial(pack_gptq, zeros_as="they are")),
    "gptq by GPTQModel": (
        GPTQ | {"meta": {"quantizer": ["gptqmodel:2.2.0"]}},
        partial(pack_gptq, zeros_as="words less ones"),
    ),
    "gptq, overrides": (
        GPTQ | {"dynamic": {r"+:.*(k|up)_proj": {"bits": 8, "group_size": 64}, r"-:.*v_proj": {}}},
        dict.fromkeys(["k_proj", "up_proj"], partial(pack_gptq, bits=8, group_size=64))
        | dict.fromkeys(["q_proj", "o_proj", "gate_proj", "down_proj"], pack_gptq),
    ),
    "desc_act": DESC_ACT,
    "desc_act, an order for each layer": (
        DESC_ACT[0] | {"group_size": 48},
        lambda weight: pack_gptq(weight, group_size=48, symmetric=True, order_seed=next(SEEDS)),
    ),
    "auto-round as gptq": (AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}, pack_gptq),
    "auto-round as awq": (AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, pack_awq),
    "auto-round, overrides": (
        AUTO_ROUND | {"packing_format": "auto_round", "extra_config": {"mlp": {"bits": 8}, "lm_head": {"bits": 16}}},
        {"mlp": partial(pack_gptq, bits=8, zeros_as="they are"), "attn": partial(pack_gptq, zeros_as="they are")},
    ),
    "fp8 blocks": (FP8, pack_fp8),
    "fp8 blocks, ue8m0": (FP8 | {"scale_fmt": "ue8m0"}, partial(pack_fp8, as_exponents=True)),
    "fp8 tensors": ({"quant_method": "fp8"}, partial(pack_fp8, block=(WHOLE, WHOLE), name="weight_scale")),
    "fp8 rows": ({"quant_method": "fbgemm_fp8"}, partial(pack_fp8, block=(1, WHOLE), name="weight_scale")),
    "modelopt nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, pack_modelopt_nvfp4),
}
GROUPS = {"strategy": "group", "group_size": 32}
EXPONENTS = {"type": "float", "scale_dtype": torch.uint8, **GROUPS}
COMPRESSED_TENSORS = {
    "w4a16": ("pack-quantized", {"num_bits": 4, **GROUPS}),
    "w4a16, asymmetric": ("pack-quantized", {"num_bits": 4, "symmetric": False, **GROUPS}),
    "w2a16": ("pack-quantized", {"num_bits": 2, "symmetric": False, **GROUPS}),
    "w8a16, asymmetric rows": ("pack-quantized", {"num_bits": 8, "symmetric": False, "strategy": "channel"}),
    "w4a16, asymmetric tensors": ("pack-quantized", {"num_bits": 4, "symmetric": False, "strategy": "tensor"}),
    "int8 rows": ("int-quantized", {"strategy": "channel"}),
    "int8, asymmetric tensors": ("int-quantized", {"strategy": "tensor", "symmetric": False}),
    "fp8 rows": ("float-quantized", {"type": "float", "strategy": "channel"}),
    "fp8 blocks": ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [48, 64]}),
    "mxfp8": ("mxfp8-quantized", EXPONENTS),
    "mxfp4": ("mxfp4-pack-quantized", {"num_bits": 4, **EXPONENTS}),
    "nvfp4": ("nvfp4-pack-quantized", {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}),
}
TOKENS = torch.arange(40) * 7 + 3
LAYER = "model.layers.1.mlp.down_proj"


@torch.no_grad()
def check_logits(folder, also_compiled=False, **options):
    expected = dense_model(folder)(TOKENS[None]).logits[0]
    with LLM(str(folder), kernels="reference", device="cpu", **options) as llm:
        assert_close(target_logits(llm, TOKENS, 23), expected, atol=1e-3, rtol=0)
    if also_compiled:  # the compiled kernels round their activations to 8 bits
        error = target_logits(LLM(str(folder), device="cpu"), TOKENS, 23) - expected
        assert error.norm() < 0.15 * expected.norm()


@pytest.mark.parametrize("name", FORMATS)
def test_weights_are_exact(tmp_path, tokenizer, name):
    folder, exact = save_quantized(tmp_path, tokenizer, *FORMATS[name])
    weights = open_weights(folder)
    for tensor, matrix in exact.items():
        assert weights.load(tensor).dequantize().equal(matrix)
    assert 0 < weights.packed_nbytes < weights.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_logits_agree_with_transformers(tmp_path, tokenizer, name):
    folder, _ = save_quantized(tmp_path, tokenizer, *FORMATS[name])
    check_logits(folder, also_compiled=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPRESSED_TENSORS)
def test_compressed_tensors_agree_with_their_library(tmp_path, tokenizer, name):
    layout, settings = COMPRESSED_TENSORS[name]
    folder, exact = save_quantized(tmp_path, tokenizer, *compressed_tensors(layout, **settings), with_lm_head=True)
    weights = open_weights(folder)
    for tensor, matrix in exact.items():
        assert weights.load(tensor).spec.bits == settings.get("num_bits", 8)
        assert weights.load(tensor).dequantize().to(matrix.dtype).equal(matrix)  # it gives some in bfloat16
    if name != "nvfp4":  # whose bfloat16 is rounded
        check_logits(folder, also_compiled=True)


@pytest.mark.slow
def test_compressed_tensors_of_mixed_formats_and_with_a_group_index(tmp_path, tokenizer):
    int4, pack_int4 = compressed_tensors("pack-quantized", num_bits=4, **GROUPS)
    fp8, pack_float8 = compressed_tensors("float-quantized", type="float", strategy="channel")

    def pack_scattered(weight):
        """The library no longer writes a group index, so the columns that it has grouped are shuffled here."""
        from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

        tensors, exact = pack_int4(weight)
        order = torch.randperm(weight.shape[1])
        integers = unpack_from_int32(tensors["weight_packed"], 4, weight.shape)[:, order]
        return tensors | {"weight_packed": pack_to_int32(integers, 4), "weight_g_idx": order // 32}, exact[:, order]

    groups = {each["format"]: each["config_groups"]["group_0"] | {"format": each["format"]} for each in (int4, fp8)}
    settings = int4 | {"format": "mixed-precision", "config_groups": groups}
    packers = {"q_proj": pack_int4, "k_proj": pack_float8, "up_proj": pack_scattered, "down_proj": pack_scattered}
    check_logits(save_quantized(tmp_path, tokenizer, settings, packers)[0], also_compiled=True)


@pytest.mark.slow
def test_a_quantized_conv1d_is_refused(tmp_path, tokenizer):
    folder, _ = save_quantized(tmp_path, tokenizer, GPTQ, {"attn.c_proj": pack_gptq}, "gpt2")
    with pytest.raises(ModelError, match="is a quantized Conv1D"):
        LLM(str(folder))


@pytest.mark.slow
def test_fp8_agrees_with_transformers_own_reader(tmp_path, tokenizer):
    from transformers import AutoModelForCausalLM

    settings = FP8 | {"weight_block_size": [32, 32], "dequantize": True}
    folder, exact = save_quantized(tmp_path, tokenizer, settings, partial(pack_fp8, block=(32, 32)))
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).state_dict()
    assert all(open_weights(folder).load(name).dequantize().equal(theirs[name]) for name in exact)


def test_a_symmetric_gptq_matrix_keeps_no_zero_points(tmp_path, tokenizer):
    folder, _ = save_quantized(tmp_path, tokenizer, *FORMATS["gptq, symmetric"])
    matrix = open_weights(folder).load(f"{LAYER}.weight")
    assert type(matrix) is QuantizedMatrix
    assert (matrix.spec.bits, matrix.spec.offset) == (4, Offset.NONE)


@pytest.mark.parametrize("symmetric", [False, True])
def test_any_columns_of_a_reordered_matrix_are_exact(tmp_path, tokenizer, symmetric):
    folder, exact = save_quantized(tmp_path, tokenizer, DESC_ACT[0], partial(DESC_ACT[1], symmetric=symmetric))
    matrix = open_weights(folder).load(f"{LAYER}.weight")
    for start, end in ((0, 80), (80, 160), (7, 8), (13, 101)):
        assert matrix[3:].slice_inputs(start, end).dequantize().equal(exact[f"{LAYER}.weight"][3:, start:end])


@pytest.mark.parametrize(
    ("filename", "content", "packer"),
    [
        ("quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, pack_awq),
        ("quantize_config.json", {"bits": 4, "group_size": 32}, pack_gptq),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}, pack_modelopt_nvfp4),
    ],
)
def test_settings_in_a_file_of_their_own(tmp_path, tokenizer, filename, content, packer):
    folder, _ = save_quantized(tmp_path, tokenizer, None, packer)
    with pytest.raises(ModelError, match="but no quantization_config"):
        open_weights(folder)
    (folder / filename).write_text(json.dumps(content))
    check_logits(folder)


def test_auto_gptqs_own_name_for_the_weights(tmp_path, tokenizer):
    folder, exact = save_quantized(tmp_path, tokenizer, None, pack_gptq)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    assert open_weights(folder).load(f"{LAYER}.weight").dequantize().equal(exact[f"{LAYER}.weight"])


def test_the_file_adds_to_the_config(tmp_path, tokenizer):
    folder, _ = save_quantized(tmp_path, tokenizer, GPTQ, FORMATS["gptq v2"][1])
    (folder / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "gptq_v2"}))
    check_logits(folder)


@pytest.mark.parametrize("layout", [{}, {"checkpoint_format": "gptq"}])
def test_full_settings_need_no_side_file_offline(tmp_path, tokenizer, layout):
    folder, _ = save_quantized(tmp_path, tokenizer, GPTQ | layout, pack_gptq)
    asked = []

    def read_json(filename):
        asked.append(filename)
        raise HubError("offline")

    stored = SafetensorsSource("tiny", [folder / "model.safetensors"])
    assert with_quantized_layers(stored, {"quantization_config": GPTQ | layout}, read_json).is_quantized
    assert asked == ([] if layout else ["quantize_config.json"])
    with pytest.raises(HubError):
        with_quantized_layers(stored, {"quantization_config": {"quant_method": "gptq"}}, read_json)


def test_nvfp4_is_counted_at_its_size_in_memory(tmp_path, tokenizer):
    folder, _ = save_quantized(tmp_path, tokenizer, {"quant_algo": "NVFP4"}, pack_modelopt_nvfp4)
    weights = open_weights(folder)
    packed = [matrix for matrix in map(weights.load, weights.names) if not isinstance(matrix, torch.Tensor)]
    loaded_bytes = sum(matrix.shape.numel() / 2 + matrix.scales.nbytes for matrix in packed)
    assert weights.packed_nbytes == pytest.approx(loaded_bytes, rel=0.01)


def test_rounding_that_is_skipped_is_logged_once(tmp_path, tokenizer, caplog):
    folder, _ = save_quantized(tmp_path, tokenizer, FP8, pack_fp8)
    scales = ["model.layers.0.self_attn.k_scale", "model.layers.0.self_attn.v_proj.v_scale", f"{LAYER}.input_scale"]
    edit_tensors(folder / "model.safetensors", {name: torch.tensor(0.5) for name in scales})
    check_logits(folder)
    assert caplog.text.count("made to run with quantized activations and KV cache") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "overrides"),
    [
        ("awq", "gemma3_text", {"head_dim": 16}),
        ("desc_act", "phi3", {"pad_token_id": 0}),
        ("fp8 blocks", "qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
        ("gptq", "mixtral", {"num_local_experts": 3}),
    ],
)
def test_on_the_transformers_backend(tmp_path, tokenizer, name, family, overrides):
    if ON_GPU:
        pytest.skip("there the tests ask for batch_invariant, which these models refuse")
    folder, _ = save_quantized(tmp_path, tokenizer, *FORMATS[name], family, **overrides)
    check_logits(folder, also_compiled=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["awq", "desc_act", "desc_act, an order for each layer", "fp8 blocks"])
def test_one_seed_gives_one_answer_with_a_quantized_drafter(tmp_path, tokenizer, name):
    target, _ = save_quantized(tmp_path / "target", tokenizer, *FORMATS[name])
    drafter, _ = save_quantized(tmp_path / "drafter", tokenizer, *FORMATS["gptq, symmetric"])
    plain = LLM(str(target), speculative_config="off")
    drafting = LLM(str(target), speculative_config=tiny.drafting(str(drafter), 3), max_num_batched_tokens=16)
    prompts = ["the cat sat on the mat " * 3, "b"]
    params = SamplingParams(seed=3, max_tokens=24, ignore_eos=True)
    alone = [tiny.reply_of(plain.generate(prompt, params)).token_ids for prompt in prompts]
    assert [result.outputs[0].token_ids for result in drafting.generate(prompts, params)] == alone


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="needs a GPU for each rank")
def test_two_ranks(tmp_path, tokenizer):
    packers = {"layers.0.mlp": DESC_ACT[1], "layers.0.self_attn": DESC_ACT[1], "layers.1": pack_gptq}
    folder, _ = save_quantized(tmp_path, tokenizer, GPTQ, packers)
    check_logits(folder, tensor_parallel_size=2)


def _compressed(**settings):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups, **settings}


REFUSED = [
    (AWQ | {"version": "gemv"}, "AWQ version 'gemv'"),
    (AWQ | {"bits": 8}, "to 8 bits"),
    (GPTQ | {"bits": 3}, "to 3 bits"),
    (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 3}}}, "to 3 bits"),
    (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ format 'marlin'"),
    (GPTQ | {"rotation": "hadamard"}, "transform of its activations (rotation)"),
    (GPTQ | {"group_size": 8}, "blocks of 1 by 8"),
    (GPTQ | {"group_size": "big"}, "is malformed"),
    (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type 'mx_fp'"),
    (_compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity format 'sparse-24-bitmask'"),
    (_compressed(transform_config={"config_groups": {"u": {}}}), "(transform_config)"),
    (_compressed(format="marlin-24"), "format 'marlin-24'"),
    ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo 'W4A8_AWQ'"),
    ({"load_in_4bit": True}, "quant_method 'bitsandbytes'"),
    ({"quant_method": "hqq"}, "quant_method 'hqq'"),
]


@pytest.mark.parametrize(("settings", "message"), REFUSED)
def test_refused_by_name_before_the_download(tmp_path, monkeypatch, target, settings, message):
    served = shutil.copytree(target, tmp_path / "served")
    edit_json(served / "config.json", quantization_config=settings)
    with mock_hub.serve(monkeypatch, served, tmp_path / "cache") as hub:
        with pytest.raises(ModelError, match=re.escape(message)):
            open_checkpoint(mock_hub.NAME)
        assert not any("safetensors" in filename for filename in hub.asked)


def _with_nan(codes):
    return codes.view(torch.uint8).index_fill(1, torch.tensor([5]), 0xFF).view(codes.dtype)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"qzeros": None}, "lacks the tensor qzeros"),
        ("awq", {"qweight": None}, "but no weights"),
        ("awq", {"qweight": lambda words: words[:, 1:]}, "its qweight has the shape [160, 7]"),
        ("awq", {"qweight": lambda words: words[:96]}, "its scales has the shape"),
        ("awq", {"qweight": lambda words: words.long()}, "its qweight is torch.int64"),
        ("awq", {"scales": lambda scales: scales / 0}, "a scale that is not finite"),
        ("awq", {"pre_quant_scale": torch.ones(160)}, "pre_quant_scale is not part of a supported format"),
        ("gptq", {"qzeros": lambda words: words.repeat(1, 2)}, "its qzeros has the shape"),
        ("gptq", {"g_idx": lambda groups: groups + 1}, "does not put 32 inputs in each group"),
        ("desc_act", {"g_idx": None}, "lacks the tensor g_idx"),
        ("fp8 blocks", {"weight_scale_inv": None}, "but it has no weight_scale"),
        ("fp8 blocks", {"weight_scale_inv": lambda grid: grid.T}, "its weight_scale_inv has the shape [5, 2]"),
        ("fp8 blocks", {"weight": _with_nan}, "a weight that is NaN"),
        ("fp8 blocks", {"weight": lambda codes: codes.to(torch.float8_e5m2)}, "is torch.float8_e5m2"),
        ("modelopt nvfp4", {"weight_scale_2": None}, "lacks NVFP4's global scale"),
    ],
)
def test_a_damaged_layer_gets_one_line(tmp_path, tokenizer, name, changes, message):
    folder, _ = save_quantized(tmp_path, tokenizer, *FORMATS[name])
    edit_tensors(folder / "model.safetensors", {f"{LAYER}.{part}": change for part, change in changes.items()})
    with pytest.raises(ModelError, match=f"^cannot read the quantized layer '{LAYER}' .*{re.escape(message)}.*$"):
        open_weights(folder).load(f"{LAYER}.weight")
