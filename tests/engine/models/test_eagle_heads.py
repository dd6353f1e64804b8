"""EAGLE heads against their formulas, and what the loader refuses."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

from surefoot.engine.models.decoder import Decoder
from surefoot.engine.models.heads.eagle.checkpoint import EagleCheckpoint
from surefoot.engine.models.heads.eagle.network import EagleHead
from surefoot.engine.models.heads.kinds import detect_kind
from surefoot.engine.models.weights import file_store
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.errors import ModelError
from surefoot.kernels.paging import BLOCK_SIZE, CacheSize
from surefoot.kernels.reference.ops import ReferenceKernels
from surefoot.kernels.select import select_kernels
from surefoot.kernels.types import PagedBatch
from tests.helpers import tiny
from tests.helpers.eagle_oracle import AUX_LAYERS_KEY, LAYOUTS, deep_target, save_head

CPU = torch.device("cpu")
BLOCK_TABLE = torch.tensor([[5, 0, 7, 2], [3, 6, 1, 4]])
STEPS = 4


class Target:
    """A saved target model, for which heads can be loaded without an engine."""

    def __init__(self, folder, model, tokenizer):
        self.model = model
        self.vocab_size = len(tokenizer)
        self.checkpoint = Checkpoint(tiny.save(folder, model, tokenizer))

    def load(self, speculative, kernels=None, dtype=torch.float32):
        kernels = kernels or select_kernels(CPU)
        overrides = speculative.get(AUX_LAYERS_KEY), speculative.get("rope_theta")
        checkpoint = EagleCheckpoint(speculative["model"], None, self.checkpoint, speculative["method"], *overrides)
        decoder = Decoder(self.checkpoint, kernels, dtype, self.vocab_size, 4 * BLOCK_SIZE)
        head = EagleHead(checkpoint, decoder, kernels)
        for network in (decoder, head):
            network.allocate_cache(CacheSize(BLOCK_TABLE.numel()))
        return decoder, head


@pytest.fixture(scope="module")
def deep(tmp_path_factory, tokenizer):
    return Target(tmp_path_factory.mktemp("deep"), deep_target(len(tokenizer)), tokenizer)


@pytest.fixture(scope="module")
def shallow(tmp_path_factory, tokenizer):
    """Its vocabulary is padded, and its lm_head is its embedding."""
    model = tiny.random_model(len(tokenizer) + 19, tie_word_embeddings=True)
    return Target(tmp_path_factory.mktemp("shallow"), model, tokenizer)


def batch_of(starts, lengths, device=CPU):
    slots = torch.arange(2, device=device)
    starts = torch.tensor(starts, device=device)
    return PagedBatch.of(BLOCK_TABLE.to(device), slots, starts, lengths, 4 * BLOCK_SIZE)


def chunk_tokens(sequences, starts, lengths):
    runs = zip(sequences, starts, lengths, strict=True)
    return torch.tensor([token for tokens, start, length in runs for token in tokens[start : start + length]])


def unrolled_logits(decoder, head, sequences):
    """The logits of `Oracle.unroll`, for sequences of 31 and 22 tokens. The two networks use different chunks."""
    for starts, lengths in [([0, 0], [19, 3]), ([19, 3], [11, 18])]:
        decoder.forward(chunk_tokens(sequences, starts, lengths), batch_of(starts, lengths), head)
    logits = [[], []]
    for starts, lengths in [([0, 0], [5, 17]), ([5, 17], [25, 4])]:
        batch = batch_of(starts, lengths)
        hidden = head.forward(
            chunk_tokens([tokens[1:] for tokens in sequences], starts, lengths), head.features(batch), batch
        )
        for seq_logits, rows in zip(logits, head.logits(hidden).split(lengths), strict=True):
            seq_logits.extend(rows)
    hidden = hidden[batch.query_start[1:] - 1]
    for step in range(STEPS - 1):
        drafts = torch.stack([seq_logits[-1].argmax() for seq_logits in logits])
        hidden = head.forward(drafts, head.feedback(hidden), batch_of([30 + step, 21 + step], [1, 1]))
        for seq_logits, row in zip(logits, head.logits(hidden), strict=True):
            seq_logits.append(row)
    return [torch.stack(seq_logits) for seq_logits in logits]


def assert_agrees(target, speculative, oracle, kernels=None):
    decoder, head = target.load(speculative, kernels)
    oracle.vocab_size = target.vocab_size
    generator = torch.Generator().manual_seed(0)
    for _ in range(2):  # the second round overwrites the rows of the first
        sequences = [torch.randint(target.vocab_size, (length,), generator=generator).tolist() for length in (31, 22)]
        found = unrolled_logits(decoder, head, sequences)
    for tokens, logits in zip(sequences, found, strict=True):
        drafts, expected = oracle.unroll(tokens, STEPS)
        assert_close(logits, expected, atol=2e-3, rtol=0)
        assert logits[-STEPS:].argmax(1).tolist() == drafts


def edit_head(speculative, config=None, decoder=None, tensors=None):
    """Updates a saved head. A tensor's change is its new value, a function of its old one, or None to remove it."""
    path = Path(speculative["model"], "config.json")
    saved = json.loads(path.read_text()) | (config or {})
    saved.get("transformer_layer_config", saved).update(decoder or {})
    path.write_text(json.dumps(saved))
    if tensors:
        path = path.with_name("model.safetensors")
        weights = {name: weight.clone() for name, weight in load_file(path).items()}
        weights |= {name: change(weights[name]) if callable(change) else change for name, change in tensors.items()}
        save_file({name: weight.contiguous() for name, weight in weights.items() if weight is not None}, path)


def assert_refused(target, speculative, cause):
    with pytest.raises(ModelError, match=cause) as caught:
        target.load(speculative)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_agree_with_the_formulas(tmp_path, deep, shallow, layout):
    assert_agrees(deep, *save_head(tmp_path / "deep", layout, deep.model))
    assert_agrees(shallow, *save_head(tmp_path / "shallow", layout, shallow.model), ReferenceKernels(CPU))


def test_overrides_win_over_the_config(tmp_path, deep):
    speculative, oracle = save_head(tmp_path, "specforge", deep.model)
    oracle.aux_layers = [1, 7, 3]  # the user's ids are layers' inputs, even where they start at 1
    oracle.rope_base = 50.0
    assert_agrees(deep, speculative | {AUX_LAYERS_KEY: [1, 7, 3], "rope_theta": 50.0}, oracle)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "factor": 2.0},
    ],
)
def test_scaled_rope_is_the_one_transformers_gives(tmp_path, shallow, scaling):
    scaling = {**scaling, "original_max_position_embeddings": 8}
    speculative, _ = save_head(tmp_path, "eagle", shallow.model)
    edit_head(speculative, {"rope_theta": 500.0, "rope_scaling": scaling})
    ours = EagleCheckpoint(tmp_path, None, shallow.checkpoint, "eagle").config.architecture
    theirs = LlamaRotaryEmbedding(LlamaConfig.from_pretrained(tmp_path))
    assert_close(ours.rope.frequencies, theirs.inv_freq)
    assert ours.rope.scale == theirs.attention_scaling


def test_what_trainers_leave_behind_is_ignored(tmp_path, deep):
    speculative, oracle = save_head(tmp_path, "surefoot", deep.model)
    unused = {"verifier_norm.weight": torch.ones(48), "layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    edit_head(speculative, tensors={**unused, "t2d": None})
    assert_agrees(deep, speculative, oracle)


def test_a_head_may_leave_out_the_targets_padding(tmp_path, shallow):
    speculative, oracle = save_head(tmp_path, "eagle, no bias", shallow.model)
    edit_head(speculative, {"vocab_size": shallow.vocab_size})
    assert_agrees(shallow, speculative, oracle)


@pytest.mark.parametrize(
    ("layout", "shared"),
    [
        ("eagle", (True, True)),
        ("speculators", (False, False)),
        ("speculators, two aux layers, both norms", (True, True)),
    ],
)
def test_copies_of_the_targets_weights_are_held_once(tmp_path, deep, layout, shared):
    decoder, head = deep.load(save_head(tmp_path, layout, deep.model)[0])
    assert (head.embedding is decoder.embedding, head.lm_head is decoder.lm_head) == shared


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_features_past_float16_are_kept_and_counted(tmp_path, deep, dtype):
    _, head = deep.load(save_head(tmp_path, "eagle3", deep.model)[0], dtype=dtype)
    batch = batch_of([0, 0], [1, 1])
    head.write([torch.full((2, 48), 1e6)] * 3, batch)
    features = head.features(batch)
    assert 65504 < features.abs().max() < torch.inf
    logits = head.logits(head.forward(torch.tensor([4, 5]), features, batch))
    assert (logits.dtype, logits.is_contiguous()) == (torch.float32, True)
    assert logits.amax(1).isfinite().all()
    assert head.cache_cost.block_bytes == BLOCK_SIZE * (2 * (12 + 16) + 48) * dtype.itemsize  # values are padded to 16


@pytest.mark.parametrize("layout", ["eagle", "surefoot"])
def test_a_step_reads_nothing_back(tmp_path, shallow, layout):
    meta = torch.device("meta")  # whose tensors have no values to read
    decoder, head = shallow.load(save_head(tmp_path, layout, shallow.model)[0], ReferenceKernels(meta))
    batch = batch_of([0, 0], [2, 1], meta)
    tokens = torch.zeros(3, dtype=torch.int64, device=meta)
    decoder.forward(tokens, batch, head)
    hidden = head.forward(tokens, head.feedback(head.forward(tokens, head.features(batch), batch)), batch)
    assert head.logits(hidden).shape == (3, shallow.vocab_size)


TENSOR_FAULTS = [
    ("surefoot", {"layers.0.hidden_norm.weight": None}, "lacks the tensor 'layers.0.hidden_norm.weight'"),
    ("surefoot", {"fc_norm.2.weight": None}, "lacks the tensor 'fc_norm.2.weight'"),
    ("surefoot", {"lm_head.weight": None}, "lacks the tensor 'lm_head.weight'"),
    ("surefoot", {"d2t": None}, "lacks the tensor 'd2t'"),
    ("eagle3, narrower", {"embed_tokens.weight": None}, "lacks the tensor 'embed_tokens.weight'"),
    ("eagle, two layers, qkv bias", {"layers.1.self_attn.k_proj.bias": None}, "lacks the tensor .*k_proj.bias"),
    ("speculators, qwen3, window", {"layers.0.self_attn.q_norm.weight": None}, "lacks the tensor .*q_norm"),
    ("surefoot", {"input_norm.weight": torch.ones(144)}, "no place for the tensor 'input_norm.weight'"),
    ("surefoot", {"layers.1.mlp.up_proj.weight": torch.ones(52, 48)}, "no place for the tensor 'layers.1"),
    ("eagle, no bias", {"fc.bias": torch.ones(48)}, "no place for the tensor 'fc.bias'"),
    ("surefoot", {"fc.weight": lambda fc: fc[:, :100]}, r"'fc.weight' .* shape \[48, 144\]"),
    ("surefoot", {"fc.weight": lambda fc: fc[:, :96]}, "trained on 2 aux hidden states"),
    ("surefoot", {"norm.weight": lambda norm: norm.to(torch.int8)}, "calls for floats"),
    ("surefoot", {"d2t": lambda d2t: d2t + torch.arange(len(d2t))}, "bad d2t: .* outside"),  # ids, not offsets
    ("surefoot", {"d2t": lambda d2t: d2t - 50}, "bad d2t: .* outside"),
    ("surefoot", {"d2t": lambda d2t: -torch.arange(len(d2t))}, "bad d2t: .* twice"),
    ("surefoot", {"d2t": torch.zeros_like}, "bad d2t: .* t2d"),
    ("surefoot", {"d2t": lambda d2t: d2t.half()}, "bad d2t: .* integers"),
    ("surefoot", {"d2t": lambda d2t: d2t[1:]}, "bad d2t: .* integers"),
    ("surefoot", {"mask_hidden": torch.ones(1, 144)}, "parallel drafter"),
]


@pytest.mark.parametrize(("layout", "tensors", "cause"), TENSOR_FAULTS)
def test_wrong_tensors_are_refused(tmp_path, shallow, layout, tensors, cause):
    speculative, _ = save_head(tmp_path, layout, shallow.model)
    edit_head(speculative, tensors=tensors)
    assert_refused(shallow, speculative, cause)


CONFIG_FAULTS = [
    ({"architectures": ["DFlashDraftModel"]}, {}, 'give the method "dflash"'),
    ({"speculators_model_type": "peagle"}, {}, "parallel drafter"),
    ({"ptd_token_id": 0}, {}, "parallel drafter"),
    ({"speculators_model_type": "mlp"}, {}, "of type 'mlp'"),
    ({"surefoot_format_version": 2}, {}, "upgrade surefoot"),
    ({"quantization_config": {"bits": 4}}, {}, "quantized"),
    ({"target_hidden_size": 64}, {}, "another model .* width 64, not 48"),
    ({}, {"vocab_size": 200}, "another model .* 200 tokens"),
    ({}, {"vocab_size": 400}, "another model .* 400 tokens"),
    ({"surefoot_target_fingerprint": "0123"}, {}, "another model .* other weights"),
    ({AUX_LAYERS_KEY: [2, 16, 29]}, {}, "another depth"),
    ({AUX_LAYERS_KEY: None}, {}, "default ones collide"),
    ({AUX_LAYERS_KEY: [0, "1", 2]}, {}, "list of integers"),
    ({"fc_norm": "no"}, {}, "true or false for fc_norm"),
    ({"transformer_layer_config": {}}, {}, "positive integer for hidden_size"),
    ({}, {"model_type": "gemma2"}, "model_type 'gemma2'"),
    ({}, {"hidden_act": "gelu"}, "activation 'gelu'"),
    ({}, {"partial_rotary_factor": 0.5}, "partial RoPE"),
    ({}, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE of type 'dynamic'"),
    ({}, {"rope_parameters": {"rope_type": "llama3"}}, "cannot read the config"),
    ({}, {"rms_norm_eps": "small"}, "cannot read the config"),
    ({}, {"sliding_window": 8, "layer_types": []}, "layer_types"),
]


@pytest.fixture
def fetched(monkeypatch, tmp_path):
    """Serves tmp_path as the hub would, and lists the files that were asked for."""
    asked = []

    def download(name, filename, revision):
        asked.append(filename)
        if not (tmp_path / filename).exists():
            raise file_store.EntryNotFoundError(filename)
        return tmp_path / filename

    monkeypatch.setattr(file_store, "hf_hub_download", download)
    return asked


@pytest.mark.parametrize(("config", "decoder", "cause"), CONFIG_FAULTS)
def test_wrong_configs_are_refused_before_weights_are_fetched(tmp_path, fetched, shallow, config, decoder, cause):
    speculative, _ = save_head(tmp_path, "surefoot", shallow.model)
    edit_head(speculative, config, decoder)
    assert_refused(shallow, speculative | {"model": "maker/head"}, cause)
    assert fetched == ["config.json"]


@pytest.mark.parametrize(
    ("layout", "options", "cause"),
    [
        ("surefoot", {AUX_LAYERS_KEY: [0, 1, 3]}, "the ids 0 to 2"),
        ("surefoot", {AUX_LAYERS_KEY: [-1, 0, 1]}, "the ids 0 to 2"),
        ("surefoot", {AUX_LAYERS_KEY: []}, "the ids 0 to 2"),
        ("surefoot", {AUX_LAYERS_KEY: [0, 1]}, "trained on 3 aux hidden states"),
        ("surefoot", {"rope_theta": 0.0}, "positive number"),
        ("eagle", {AUX_LAYERS_KEY: [0, 1, 2]}, "only the target's final output"),
        ("eagle", {"method": "eagle3"}, 'give the method "eagle",'),
        ("eagle3", {"method": "eagle"}, 'give the method "eagle3",'),
    ],
)
def test_wrong_options_are_refused(tmp_path, shallow, layout, options, cause):
    assert_refused(shallow, save_head(tmp_path, layout, shallow.model)[0] | options, cause)


def test_a_hub_head_loads_and_its_tensors_tell_the_method(tmp_path, fetched, deep):
    speculative, oracle = save_head(tmp_path, "eagle", deep.model)
    speculative["model"] = "maker/head"
    assert_agrees(deep, speculative, oracle)
    assert_refused(deep, speculative | {"method": "eagle3"}, 'give the method "eagle",')


def test_a_whole_model_is_not_a_head(shallow):
    assert_refused(shallow, {"method": "eagle", "model": shallow.checkpoint.name}, '"draft_model"')
    assert detect_kind(shallow.checkpoint.name, None) is None


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_config_alone_tells_an_eagle3_head(tmp_path, fetched, shallow, layout):
    speculative, _ = save_head(tmp_path, layout, shallow.model)
    assert detect_kind("maker/head", None) == ("eagle3" if speculative["method"] == "eagle3" else None)
    assert fetched == ["config.json"]


def test_only_a_pickle_of_tensors_is_read(tmp_path, shallow):
    speculative, oracle = save_head(tmp_path, "eagle", shallow.model)
    path = tmp_path / "pytorch_model.bin"
    torch.save(torch.load(path), path, _use_new_zipfile_serialization=False)
    assert_agrees(shallow, speculative, oracle)
    for content in ({"fc.weight": Path("an object")}, {"state": {}}, [torch.ones(1)]):
        torch.save(content, path)
        assert_refused(shallow, speculative, "holds more than tensors")
    path.write_bytes(path.read_bytes()[:100])
    assert_refused(shallow, speculative, "damaged")
    path.unlink()
    assert_refused(shallow, speculative, "neither model.safetensors nor pytorch_model.bin")


@pytest.mark.parametrize(
    ("name", "fits"),
    [
        ("maker/tiny-1b-instruct", True),
        ("maker/Meta-Tiny-1B-Instruct-BF16", True),
        ("mirror/our-small-model", True),
        ("maker/Tiny-1B", False),
        ("maker/Tiny-1.1B-Instruct", False),
    ],
)
def test_a_hub_name_is_refused_only_if_it_is_plainly_another_model(tmp_path, shallow, name, fits):
    save_head(tmp_path, "surefoot", shallow.model)  # for maker/Tiny-1B-Instruct
    target = copy.copy(shallow.checkpoint)
    target.name = name
    EagleCheckpoint(tmp_path, None, target, "eagle3")  # a folder's name proves nothing
    target.folder = None
    if fits:
        EagleCheckpoint(tmp_path, None, target, "eagle3")
    else:
        with pytest.raises(ModelError, match="its config names 'maker/Tiny-1B-Instruct'"):
            EagleCheckpoint(tmp_path, None, target, "eagle3")


def test_the_fingerprint_follows_the_weights_and_not_their_type_or_folder(tmp_path, tokenizer):
    model = tiny.random_model(len(tokenizer)).bfloat16()
    narrow = Checkpoint(tiny.save(tmp_path / "narrow", model, tokenizer))
    wide = Target(tmp_path / "wide", model.float(), tokenizer)
    speculative, _ = save_head(tmp_path / "head", "surefoot", model)
    edit_head(speculative, {"surefoot_target_fingerprint": narrow.fingerprint})
    shutil.rmtree(tmp_path / "narrow")
    wide.load(speculative)
    assert_refused(Target(tmp_path / "tuned", tiny.perturb(model, 0.002), tokenizer), speculative, "other weights")
