"""Packed weights in Triton: their size, their launches and their use in a graph. test_triton.py checks each format."""

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("triton")

from surefoot.engine.selfcheck.fake_graph import fake_capture
from surefoot.engine.selfcheck.layer_checks import REFERENCE
from surefoot.kernels.op_types import LinearOp
from surefoot.kernels.quantization import QuantizedMatrix
from surefoot.kernels.random_weights import SAMPLE_SPECS, random_quantized
from surefoot.kernels.select import pick_device
from surefoot.kernels.triton import packing
from surefoot.kernels.triton.launch import build_key, handled_by
from surefoot.kernels.triton.ops import TritonKernels
from surefoot.kernels.types import Norm
from surefoot.kernels.weights import LinearWeight

CPU = torch.device("cpu")
META = torch.device("meta")
DEVICE = pick_device("auto")
H100_MULTIPROCESSORS = 132

FILE_BYTES = {  # for 256 weights, as each file format stores them
    "q8_0": 272,
    "q4_0": 144,
    "q4_1": 160,
    "q5_0": 176,
    "q5_1": 192,
    "q2_k": 84,
    "q3_k": 110,
    "q4_k": 144,
    "q5_k": 176,
    "q6_k": 210,
    "iq4_nl": 144,
    "iq4_xs": 136,
    "mxfp4": 136,
    "nvfp4": 144,
    "awq": 133,
    "w4a16": 136,
    "gptq8": 262,
    "fp8": 256,
}
WIDER_FACTORS = {"q2_k": 1.24, "nvfp4": 1.34}  # their files hold scales in 4 and in 8 bits


def weight(name, outputs, inputs, dtype=torch.bfloat16):
    return LinearWeight(random_quantized(SAMPLE_SPECS[name], outputs, inputs, dtype))


def shaped_layer(outputs, inputs, batch_invariant):
    """A 4-bit layer without values."""
    matrix = random_quantized(SAMPLE_SPECS["q4_k"], 1, inputs, torch.bfloat16).to(META)
    matrix = matrix[torch.zeros(outputs, dtype=torch.int64, device=META)]
    return TritonKernels(META, batch_invariant).linear(LinearWeight(matrix))


def launches_of(layer, rows, inputs):
    launches = []
    with handled_by(launches.append):
        layer(torch.empty(rows, inputs, dtype=torch.bfloat16, device=META))
    return launches


@pytest.mark.parametrize("name", SAMPLE_SPECS)
def test_packed_weights_take_about_as_much_memory_as_their_file(name):
    packed = packing.pack(weight(name, 64, 256).matrix, CPU)
    assert 1 <= packed.words.nbytes / (64 * FILE_BYTES[name]) <= WIDER_FACTORS.get(name, 1.1)


def test_packing_in_chunks_gives_the_same_words(monkeypatch):
    matrix = weight("q5_k", 200, 512).matrix
    whole = packing.pack(matrix, CPU).words
    monkeypatch.setattr(packing, "_CHUNK_WEIGHTS", 1)
    assert packing.pack(matrix, CPU).words.equal(whole)


def test_every_float8_value_is_read_exactly_and_a_nan_still_shows():
    codes = torch.arange(256, dtype=torch.uint8).view(2, 1, 128)
    finite = codes.masked_fill(codes.view(torch.float8_e4m3fn).float().isnan(), 0)
    integers = torch.cat([finite, codes]).view(torch.int8)
    matrix = QuantizedMatrix(SAMPLE_SPECS["fp8"], integers, torch.ones(4, 1), 128, torch.bfloat16)
    rows = TritonKernels(DEVICE, False).linear(LinearWeight(matrix)).embed(torch.arange(4, device=DEVICE)).cpu()
    assert rows[:2].equal(finite.view(torch.float8_e4m3fn).float()[:, 0])
    assert rows[2:, -1].isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_narrow_layer_fills_the_gpu_and_a_warm_up_meets_every_build(batch_invariant):
    layer = shaped_layer(4096, 4096, batch_invariant)
    gemm, _ = launches_of(layer, 1, 4096)
    assert torch.Size(gemm.grid).numel() >= 3 * H100_MULTIPROCESSORS

    def builds(row_counts):
        return {build_key(launch) for rows in row_counts for launch in launches_of(layer, rows, 4096)}

    assert builds([3, 17, 33, 65, 200, 257, 1000]) <= builds(1 << power for power in range(10))
    if batch_invariant:
        assert len({launches_of(layer, rows, 4096)[0].grid[1:] for rows in (1, 33, 2048)}) == 1


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type == "cuda", reason="selfcheck has real graphs there")
def test_layers_of_mixed_formats_replay_in_a_graph_with_one_norm_each():
    torch.manual_seed(0)
    up, gate, down = (weight(name, 32, 32, torch.float32) for name in ("q4_0", "q8_0", "awq"))
    stacked = [up.select_outputs(slice(20)), gate.select_outputs(slice(12))]
    norm = Norm(torch.rand(32), 1e-5)

    def op_list(kernels):
        ops = [
            LinearOp(kernels.linear(down), adds_residual=True),
            LinearOp(kernels.gated_linear(up, gate), norm),
            LinearOp(kernels.stacked_linear(stacked), adds_residual=True),
        ]
        return lambda: kernels.op_list(ops)(x, x, None, 0, len(ops))

    x = torch.randn(2, 32)
    run = op_list(TritonKernels(CPU, False))
    replay = fake_capture(run)
    replay()
    x.normal_()
    assert_close(replay(), op_list(REFERENCE)(), atol=1e-4, rtol=1e-4)

    names = []
    with handled_by(lambda launch: names.append(launch.kernel.__name__)):
        run()
    assert (names.count("rms_norm_kernel"), names.count("packed_gemm_kernel")) == (1, 5)
