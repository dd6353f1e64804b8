"""DFlash, DSpark, DFlash2 and MTP heads, and Gemma 4's assistant, in the engine: every draw must be from the logits
that the makers' own code gives."""

import functools
import random
from collections import Counter
from pathlib import Path

import pytest
import torch

from surefoot import LLM, OptionError, SamplingParams
from surefoot.engine.models.generated import heads
from surefoot.engine.models.generated.tiny_families import TINY_FAMILIES
from surefoot.spec_decode.lookup.base import LookupToken
from surefoot.spec_decode.plan import Mode
from tests.helpers import internals, tiny
from tests.helpers.head_oracles import (
    BLOCK,
    PADDING,
    WINDOW,
    Assistant,
    Mtp,
    MuseGlimmer,
    Speculators,
    ZLab,
    edit_config,
    edit_weights,
)
from tests.helpers.proposers import assert_logits_agree, force_modes, watch_drafts, watch_logits

ALONE = {"quantization": "none", "num_speculative_tokens": BLOCK, "combine": False}
PROMPT = list(range(2, 31))  # the blocks after it cross into the next KV block

SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": WINDOW}
SCALED = {"input_embedding_scale": 3.0, "output_multiplier": 0.5, "final_logit_softcapping": 2.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 8}
PARTIAL = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25}


def speculators(kind, **options):
    return functools.partial(Speculators.random, kind=kind, **options)


def z_lab(**options):
    return functools.partial(ZLab, **options)


# The target's family, and what makes the oracle from the target.
HEADS = {
    "DFlash": ("Llama", z_lab()),
    "DFlash, causal window, biases": ("Llama", z_lab(**SLIDING, attention_bias=True)),
    "DFlash, bidirectional window": ("Llama", z_lab(**SLIDING, is_causal=False)),
    "DFlash, all causal, YaRN": ("Llama", z_lab(is_causal=True, rope_parameters=YARN)),
    "DFlash, default layers": ("Qwen3.5", z_lab(num_hidden_layers=1, options={"target_layer_ids": None})),
    "DFlash, a mask past the tokenizer, a copied RoPE": (
        "Qwen3.5",
        z_lab(options={"mask_token_id": 300}, rope_parameters=PARTIAL),
    ),
    "DFlash, scaled": ("Gemma 4, small", z_lab(options=SCALED)),
    "DFlash2": ("LFM2", z_lab(is_dflash2=True, **SLIDING, is_causal=False)),
    "Muse Glimmer": ("Llama", MuseGlimmer),
    "speculators' DFlash": ("Llama", speculators("dflash", draft_vocab_size=150)),
    "speculators' DFlash2": ("Llama", speculators("dflash2", conv_group_size=4, selector_rank=6, selector_top_k=9)),
    "DSpark": ("Qwen3.5", speculators("dspark", markov_rank=12, draft_vocab_size=150)),
    "DSpark, masks predict": (
        "gpt-oss",
        speculators("dspark", markov_rank=5, sample_from_anchor=False, confidence_head_with_markov=False),
    ),
    "DSpark, no heads": ("Llama", speculators("dspark", markov_rank=0, enable_confidence_head=False)),
    "MTP": ("Qwen3.5", Mtp),
    "MTP, experts": ("Qwen3.5-MoE", Mtp),
    "assistant": ("Gemma 4, MoE", Assistant),
    "assistant, centroids": ("Gemma 4, small", functools.partial(Assistant, num_centroids=16)),
}
ONE_OF_EACH = ["DFlash, scaled", "DFlash2", "DSpark", "MTP", "assistant, centroids"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory, tokenizer):
    """Gives the target's folder, the speculative_config and the oracle of one of `HEADS`."""

    @functools.cache
    def save(name):
        family, make_oracle = HEADS[name]
        model = tiny.random_model(len(tokenizer) + PADDING, **TINY_FAMILIES.get(family, {}), sharpness=0.15)
        target = tiny.save(tmp_path_factory.mktemp("target"), model, tokenizer)
        oracle = make_oracle(model)
        config = (
            heads.add_mtp_head(Path(target), model)
            if make_oracle is Mtp
            else oracle.save(tmp_path_factory.mktemp("head"))
        )
        return target, config, oracle

    return save


def greedy(max_tokens, **options):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **options)


def drawn(target, config, max_tokens=6, **options):
    llm = LLM(target, speculative_config=config | ALONE, max_num_batched_tokens=13, **options)
    seen = watch_logits(llm)
    llm.generate(PROMPT, greedy(max_tokens))
    return seen


@pytest.mark.parametrize("name", HEADS)
def test_logits_are_those_of_the_makers_code(saved, name):
    target, config, oracle = saved(name)
    seen = drawn(target, config)
    assert max(len(draft) for _, draft, *_ in seen) >= BLOCK - 2
    assert_logits_agree(seen, oracle)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_reference_kernels_agree_too(saved, name):
    target, config, oracle = saved(name)
    assert_logits_agree(drawn(target, config, 5, kernels="reference"), oracle)


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("depth", [1, 2])
def test_logits_survive_chunks_prefix_hits_and_preemption(saved, name, depth):
    target, config, oracle = saved(name)
    rng = random.Random(depth)
    stem = [rng.randrange(2, 290) for _ in range(45)]
    prompts = [[*stem[: rng.choice([33, 45, 45])], rng.randrange(2, 290)] for _ in range(6)]
    sizes = {"max_num_batched_tokens": 11 * depth, "num_kv_blocks": 7, "max_model_len": 80, "max_num_seqs": 5}
    llm = tiny.with_graphs(target, tiny.padding_only if depth > 1 else None, speculative_config=config | ALONE, **sizes)
    internals.engine(llm).max_steps_in_flight = depth
    force_modes(llm, lambda: Mode.HOST if depth == 1 else rng.choice([Mode.DEVICE] * 4 + [Mode.HOST, Mode.OFF]))
    llm.generate([*stem, 5], greedy(2, speculation=False))  # leaves blocks that were never drafted from
    seen = watch_logits(llm)
    results = llm.generate(prompts, greedy(34))  # up to the end of the context
    assert internals.scheduler(llm).num_preemptions > 0
    assert sum(result.num_cached_tokens for result in results) > 100
    assert_logits_agree([*rng.sample(seen, 24), max(seen, key=lambda row: len(row[0]))], oracle)
    assert tiny.is_empty(llm)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_logits_follow_accepted_drafts_and_lookup_tokens(saved, name):
    target, config, oracle = saved(name)
    reply = tiny.reply_of(LLM(target, speculative_config="off").generate(PROMPT, greedy(16))).token_ids

    class TrueTokens:
        """Supplies the first two tokens of each draft."""

        def __init__(self, seq):
            self.tokens = seq.tokens

        def lookup(self, draft_tokens, max_len, grammar):
            if not draft_tokens:
                yield [
                    LookupToken(token, "suffix", object(), 1.0) for token in reply[len(self.tokens) - len(PROMPT) :][:2]
                ]

    llm = LLM(target, speculative_config=config | ALONE | {"combine": True, "num_speculative_tokens": 3})
    internals.proposer(llm).lookup_factory.for_sequence = lambda seq: [TrueTokens(seq)]
    sources = Counter()
    watch_drafts(llm, lambda batch, seq_idx, tokens, names: sources.update([tuple(names)]))
    seen = watch_logits(llm)
    [result] = llm.generate(PROMPT, greedy(16))
    assert sources["suffix", "suffix", "model"] >= 3
    assert result.speculation.accepted >= 8
    assert_logits_agree(seen, oracle)


def test_dflash2_chooses_its_candidates_among_the_tokens_that_the_grammar_allows(saved, tokenizer):
    target, config, oracle = saved("DFlash2")
    llm = LLM(target, speculative_config=config | ALONE)
    seen = watch_logits(llm)
    llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=6, structured_outputs={"regex": "[A-H]{20}"}))
    allowed = torch.isin(
        torch.arange(len(tokenizer) + PADDING), torch.tensor(tokenizer.convert_tokens_to_ids([*"ABCDEFGH"]))
    )
    oracle = type("Masked", (), {"logits": staticmethod(functools.partial(oracle.logits, allowed=allowed))})
    assert_logits_agree(seen, oracle)
    assert all(logits.isfinite().sum() == 5 for _, _, logits, _ in seen)


@pytest.mark.parametrize("mode", [Mode.HOST, Mode.DEVICE])
def test_a_block_takes_one_pass_and_a_draft_ends_with_it(saved, mode):
    target, config, _ = saved("DSpark")
    llm = LLM(target, speculative_config=config | ALONE | {"num_speculative_tokens": BLOCK + 3})
    force_modes(llm, lambda: mode)
    network = internals.draft_network(llm)
    passes = []
    forward = network.forward
    network.forward = lambda anchors, batch: passes.append(len(anchors)) or forward(anchors, batch)
    results = llm.generate([PROMPT, PROMPT[1:]], greedy(20))
    assert {len(result.speculation.drafted_by_position) for result in results} == {BLOCK}
    assert sum(passes) == sum(result.speculation.drafted_by_position[0] for result in results)
    assert max(passes) == 2


def test_dsparks_confidence_reaches_the_tuner(saved):
    """With its logits unchanged, a head that doubts every token is expected to be right less often."""
    target, config, _ = saved("DSpark")
    chances = {}
    for bias in (-50.0, 50.0):
        llm = LLM(target, speculative_config=config | ALONE)
        internals.draft_network(llm)._confidence_head._bias.fill_(bias)
        proposer = internals.proposer(llm)
        record = proposer.record_results
        seen = chances[bias] = []
        proposer.record_results = lambda proposal, results, seen=seen, record=record: (
            seen.extend(chain.chance for chain in proposal.chains),
            record(proposal, results),
        )
        llm.generate(PROMPT, greedy(3))
    assert chances[50.0][0] > chances[-50.0][0] + 0.4


def flat(config, **changes):
    """A speculators config, with its layers' settings and its layers' outputs at the top level."""
    outputs = [layer - 1 for layer in config["aux_hidden_state_layer_ids"]]
    kept = ("block_size", "mask_token_id", "markov_rank", "draft_vocab_size")
    return (
        config["transformer_layer_config"]
        | {key: config[key] for key in kept}
        | {"target_layer_ids": outputs}
        | changes
    )


def specforge(config):
    config = flat(config, architectures=["DSparkDraftModel"])
    nested = {key: config.pop(key) for key in ("mask_token_id", "markov_rank", "target_layer_ids")}
    return config | {"dflash_config": nested | {"projector_type": "dspark"}}


LAYOUTS = {
    "DeepSpec": lambda config: flat(config, architectures=["Qwen3DSparkModel"]),
    "SpecForge": specforge,
    "only its tensors tell": lambda config: flat(config, markov_rank=None, sample_from_anchor=True),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dspark_is_read_in_the_other_trainers_layouts(saved, tmp_path, layout):
    target, _, oracle = saved("DSpark")
    config = oracle.save(tmp_path)
    edit_config(tmp_path, LAYOUTS[layout])
    assert_logits_agree(drawn(target, config), oracle)


def test_rope_on_adjacent_pairs(saved, tmp_path):
    """It is the same head, with the dimensions of its queries and keys interleaved."""
    target, _, oracle = saved("DFlash")
    config = oracle.save(tmp_path)

    def interleaved(name, weight):
        is_rotated = any(part in name for part in ("q_proj", "k_proj", "q_norm", "k_norm"))
        return weight.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2) if is_rotated else weight

    edit_weights(tmp_path, lambda weights: {name: interleaved(name, weight) for name, weight in weights.items()})
    edit_config(tmp_path, lambda saved: saved | {"rope_is_neox_style": False})
    assert_logits_agree(drawn(target, config), oracle)


def test_a_mask_embedding_in_a_file_of_its_own(saved, tmp_path):
    target, _, oracle = saved("DFlash")
    config = oracle.save(tmp_path)
    row = oracle.target.get_input_embeddings().weight[oracle.head.mask_token_id]
    torch.save({"mask_token_id": 9, "embedding": row.detach().clone()}, tmp_path / "mask_embedding.pt")
    edit_config(tmp_path, lambda saved: saved | {"dflash_config": saved["dflash_config"] | {"mask_token_id": 9}})
    assert_logits_agree(drawn(target, config), oracle)


def test_drafts_obey_the_grammar_unless_masks_are_turned_off(saved, tokenizer):
    target, config, _ = saved("DSpark, no heads")
    params = SamplingParams(temperature=0, max_tokens=12, structured_outputs={"regex": "[AB]{20}"})
    drafted = {}
    replies = []
    for mask_drafts in (True, False):
        llm = LLM(target, speculative_config=config | ALONE | {"mask_drafts": mask_drafts})
        seen = drafted[mask_drafts] = set()
        watch_drafts(llm, lambda batch, seq_idx, tokens, sources, seen=seen: seen.update(tokens))
        replies.append(tiny.reply_of(llm.generate(PROMPT, params)))
    allowed = set(tokenizer.convert_tokens_to_ids(["A", "B"]))
    assert set() < drafted[True] <= allowed
    assert drafted[False] - allowed
    assert replies[0] == replies[1]
    with pytest.raises(OptionError, match='"combine": false'):
        LLM(target, speculative_config=config | {"mask_drafts": False})
