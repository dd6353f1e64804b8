"""Writes tiny quantized checkpoints.

A packer takes a float matrix and returns a layer's tensors, and the matrix that they stand for. Those of
compressed-tensors call that library. The others pack a field at a time, from the formats' definitions.
"""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.helpers import tiny

SIZES = {"hidden_size": 64, "intermediate_size": 160}  # the last group or block of an MLP's units is partial
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [48, 32]}


def _pack_rows(fields, bits, order=None):
    """Packs each row into 32-bit words. Field j of a word holds its column order[j]."""
    per_word = 32 // bits
    words = sum(fields[:, column::per_word].long() << bits * j for j, column in enumerate(order or range(per_word)))
    return words.to(torch.int32)


def _round(weight, bits, groups, symmetric=False):
    """Unsigned integers, zero points over their whole range, scales, and the matrix that they give."""
    shape = len(weight), int(groups.max()) + 1
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else torch.randint(0, 2**bits, shape)
    scales = ((1 + torch.rand(shape)) / 2**bits).half()
    by_input = scales.float()[:, groups]
    integers = ((weight / by_input).round() + zeros[:, groups]).clamp(0, 2**bits - 1)
    return integers, zeros, scales.T, (integers - zeros[:, groups]) * by_input


def pack_awq(weight, group_size=32):
    integers, zeros, scales, exact = _round(weight, 4, torch.arange(weight.shape[1]) // group_size)
    qweight, qzeros = (_pack_rows(fields.T, 4, order=[0, 2, 4, 6, 1, 3, 5, 7]) for fields in (integers, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, exact


def pack_gptq(weight, bits=4, group_size=32, zeros_as="less one", symmetric=False, order_seed=None):
    """With `order_seed` the groups are scattered, and alike for one seed and number of inputs."""
    groups = torch.arange(weight.shape[1]) // group_size
    if order_seed is not None:
        groups = groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(order_seed))]
    integers, zeros, scales, exact = _round(weight, bits, groups, symmetric)
    qzeros = _pack_rows((zeros.T - int(zeros_as == "less one")) % 2**bits, bits)
    if zeros_as == "words less ones":
        qzeros -= _pack_rows(torch.ones_like(zeros.T), bits)
    return {"qweight": _pack_rows(integers, bits).T, "qzeros": qzeros, "scales": scales, "g_idx": groups.int()}, exact


def pack_fp8(weight, block=(48, 32), name="weight_scale_inv", as_exponents=False):
    rows, columns = (torch.arange(size) // step for size, step in zip(weight.shape, block, strict=True))
    grid = int(rows[-1]) + 1, int(columns[-1]) + 1
    exponents = torch.randint(119, 124, grid)
    scales = 2.0 ** (exponents - 127) * (1 if as_exponents else 1 + torch.rand(grid))
    by_weight = scales[rows][:, columns]
    codes = (weight / by_weight).clamp(-448, 448).to(torch.float8_e4m3fn)
    stored = exponents.to(torch.uint8) if as_exponents else scales.squeeze() if scales.numel() == 1 else scales
    return {"weight": codes, name: stored}, codes.float() * by_weight


def pack_modelopt_nvfp4(weight):
    outputs, inputs = weight.shape
    codes = torch.randint(0, 16, weight.shape)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8))
    scales = (100 * torch.rand(outputs, inputs // 16)).to(torch.float8_e4m3fn)
    factor = torch.tensor(0.0013)
    pairs = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    tensors = {"weight": pairs, "weight_scale": scales, "weight_scale_2": factor, "input_scale": torch.tensor(0.1)}
    return tensors, values * (scales.float() * factor).repeat_interleave(16, dim=1)


def compressed_tensors(layout, **weight_settings):
    """The `quantization_config` and the packer of one of compressed-tensors' schemes."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    args = QuantizationArgs(**weight_settings)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(layout)

    def pack(weight):
        outputs, inputs = weight.shape
        block = args.block_structure or (outputs if args.strategy == "tensor" else 1, args.group_size or inputs)
        grid = (1,) if args.strategy == "tensor" else (-(-outputs // block[0]), -(-inputs // block[1]))
        largest = 2 ** (args.num_bits - 1) if args.type == "int" else {4: 6, 8: 448}[args.num_bits]
        state = {"weight": weight, "weight_scale": (0.5 + torch.rand(grid)) / largest}
        if layout.startswith("mx"):
            state["weight_scale"] = state["weight_scale"].log2().floor().exp2()
        if layout.startswith("nvfp4"):
            state["weight_global_scale"] = torch.tensor([777.7])
            state["weight_scale"] = (state["weight_scale"] * 777.7).to(torch.float8_e4m3fn).float()
        if not args.symmetric:
            state["weight_zero_point"] = torch.randint(-largest, largest, grid, dtype=torch.int8)
        tensors = compressor.compress(state, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"]

    groups = {"group_0": scheme.model_dump(mode="json")}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}, pack


def edit_json(path, **changes):
    path = Path(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, changes):
    """None removes a tensor, and a function is applied to it."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name, change in changes.items():
        tensors[name] = change(tensors[name]) if callable(change) else change
    save_file({name: tensor.contiguous() for name, tensor in tensors.items() if tensor is not None}, path)


def save_quantized(folder, tokenizer, settings, packer, family="llama", with_lm_head=False, **overrides):
    """Saves `folder`/quantized and its float32 equal `folder`/dense. Returns the former and the exact matrices.

    `packer` may be a dict from a part of a layer's name to its packer. Other layers then stay dense.
    """
    model = tiny.random_model(len(tokenizer), family, **(SIZES | overrides))
    quantized, dense = (Path(tiny.save(folder / name, model, tokenizer)) for name in ("quantized", "dense"))
    packers = packer if isinstance(packer, dict) else dict.fromkeys(["_proj", ".experts."], packer)
    packers |= {"lm_head": packer} if with_lm_head else {}
    changes = {}
    exact = {}
    for name, weight in load_file(dense / "model.safetensors").items():
        pack = next((pack for part, pack in packers.items() if part in name), None)
        if pack and weight.ndim == 2:
            tensors, exact[name] = pack(weight.clone())
            changes |= {name: None} | {name.removesuffix("weight") + part: tensor for part, tensor in tensors.items()}
    edit_tensors(quantized / "model.safetensors", changes)
    edit_tensors(dense / "model.safetensors", {name: matrix.float() for name, matrix in exact.items()})
    edit_json(quantized / "config.json", quantization_config=settings)
    return quantized, exact


def dense_model(quantized):
    """transformers' model of the dequantized weights."""
    return transformers.AutoModelForCausalLM.from_pretrained(quantized.parent / "dense", dtype=torch.float32)
