"""Models on the transformers backend, against transformers alone."""

import json

import jsonschema
import pytest
import torch
import transformers
from torch.testing import assert_close

from surefoot import LLM, ModelError, OptionError, SamplingParams
from surefoot.engine.cli.main import main
from surefoot.engine.models.generated.heads import save_dflash_head, save_eagle_head
from tests import ON_GPU
from tests.helpers import internals, tiny
from tests.helpers.head_oracles import edit_config
from tests.helpers.logits import target_logits

pytestmark = pytest.mark.skipif(ON_GPU, reason="there the tests ask for batch_invariant, which these models refuse")

GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [4.0] * 6, "rope_theta": 500.0}
MIXED_LAYERS = {"sliding_window": 19, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 20, "qk_rope_head_dim": 8, "qk_nope_head_dim": 10, "v_head_dim": 6}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
ROUTED = {"first_k_dense_replace": 1, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
# Settings that send a family of our own decoder to this backend.
OTHER_GEMMA = {"hidden_activation": "relu", "tie_word_embeddings": False}
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
MAIN_FAMILIES = {
    "gpt2": ("gpt2", {}),
    "gemma 3": ("gemma3_text", {"head_dim": 16, "final_logit_softcapping": 9.0, **MIXED_LAYERS, **OTHER_GEMMA}),
    "phi-3": ("phi3", {"pad_token_id": 0, "sliding_window": 21}),
    "qwen3-moe": ("qwen3_moe", {**EXPERTS, "rope_parameters": DYNAMIC_ROPE}),
}
FAMILIES = MAIN_FAMILIES | {
    "llama with gelu and a window that it ignores": ("llama", {"hidden_act": "gelu", "sliding_window": 5}),
    "values narrower than keys, and a router that casts its weights": (
        "deepseek_v3",
        {**LATENT, **ROUTED, "num_key_value_heads": 4, "moe_intermediate_size": 20},
    ),
    "a gate of one output": ("qwen2_moe", {**EXPERTS, "shared_expert_intermediate_size": 20}),
    "opt": ("opt", {"ffn_dim": 76, "word_embed_proj_dim": 40}),
    "a matrix that no layer multiplies by": ("cohere", {"use_qk_norm": True}),
}


def save_model(folder, tokenizer, family, settings, padding=0):
    """A random model, and the folder that it is saved in."""
    model = tiny.random_model(len(tokenizer) + padding, family, **settings)
    return model, tiny.save(folder, model, tokenizer)


@torch.no_grad()
def greedy_tokens(model, prompt, count):
    tokens = torch.tensor([prompt])
    output = model.generate(tokens, attention_mask=torch.ones_like(tokens), do_sample=False, max_new_tokens=count)
    return output[0, len(prompt) :].tolist()


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_logits_agree_with_transformers(tmp_path, tokenizer, name):
    model, folder = save_model(tmp_path, tokenizer, *FAMILIES[name], padding=3)
    tokens = torch.randint(0, len(tokenizer), (100,))
    expected = model(tokens[None]).logits[0, :, : len(tokenizer)]
    for kernels in ("auto", "reference"):
        llm = LLM(folder, kernels=kernels)
        assert type(internals.target_model(llm)).__name__ == "TransformersDecoder"
        assert_close(target_logits(llm, tokens, 23), expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("name", MAIN_FAMILIES)
def test_speculation_and_grammars_change_nothing(tmp_path, tokenizer, name):
    model, folder = save_model(tmp_path / "target", tokenizer, *MAIN_FAMILIES[name])
    prompts = ["the cat sat on the mat " * 2, "red green", "b"]
    expected = [greedy_tokens(model, tokenizer.encode(prompt), 24) for prompt in prompts]
    drafter = tiny.save(tmp_path / "drafter", tiny.perturb(model, 0.03), tokenizer)
    plain = LLM(folder, speculative_config="off")
    drafting = LLM(folder, speculative_config=tiny.drafting(drafter, 3), max_num_batched_tokens=16)
    results = drafting.generate(prompts, SamplingParams(temperature=0, max_tokens=24))
    assert [result.outputs[0].token_ids for result in results] == expected
    assert 0 < sum(r.speculation.accepted for r in results) < sum(r.speculation.drafted for r in results)

    params = SamplingParams(
        seed=5, max_tokens=120, logprobs=2, structured_outputs={"json": tiny.SMALL_PET, "max_whitespace": 1}
    )
    for prompt, result in zip(prompts, drafting.generate(prompts, params), strict=True):
        jsonschema.validate(json.loads(result.outputs[0].text), tiny.SMALL_PET)
        alone = tiny.reply_of(plain.generate(prompt, params))
        assert (result.outputs[0].token_ids, result.outputs[0].logprobs) == (alone.token_ids, alone.logprobs)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_row_has_the_same_bits_in_any_batch(tmp_path, tokenizer, name):
    _, folder = save_model(tmp_path, tokenizer, *FAMILIES[name])
    llm = LLM(folder, batch_invariant=True)
    tokens = torch.randint(0, len(tokenizer), (45,))
    expected = target_logits(llm, tokens, 1)
    for chunk_size in (7, 45):
        assert target_logits(llm, tokens, chunk_size).equal(expected)


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantization": "int8"}])
def test_weights_can_be_rounded(tmp_path, tokenizer, options):
    _, folder = save_model(tmp_path, tokenizer, *MAIN_FAMILIES["phi-3"])
    tokens = torch.randint(0, len(tokenizer), (40,))
    exact = target_logits(LLM(folder), tokens, 40)
    rounded = target_logits(LLM(folder, **options), tokens, 40)
    assert 1e-3 < (rounded - exact).abs().mean() < 0.15


@pytest.mark.parametrize("method", ["eagle", "eagle3", "dspark"])
@torch.no_grad()
def test_a_head_drafts_as_it_does_on_our_own_decoder(tmp_path, tokenizer, method):
    """Dynamic RoPE changes nothing within the context, and sends the model to the transformers backend."""
    native_model = tiny.random_model(len(tokenizer), rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    fallback_model = tiny.random_model(len(tokenizer), rope_parameters=DYNAMIC_ROPE)
    speculative = (save_dflash_head if method == "dspark" else save_eagle_head)(tmp_path / "head", native_model, method)
    if method == "dspark":
        edit_config(tmp_path / "head", lambda config: config | {"aux_hidden_state_layer_ids": [0, 1]})
    speculative |= {"num_speculative_tokens": 2, "combine": False}
    if method == "eagle3":
        speculative["eagle_aux_hidden_state_layer_ids"] = [0, 1, 1]
    native_llm = LLM(tiny.save(tmp_path / "native", native_model, tokenizer), speculative_config=speculative)
    fallback_llm = LLM(tiny.save(tmp_path / "fallback", fallback_model, tokenizer), speculative_config=speculative)
    assert type(internals.target_model(fallback_llm)).__name__ == "TransformersDecoder"

    params = SamplingParams(seed=1, temperature=2, max_tokens=60, ignore_eos=True)
    [native] = native_llm.generate("the cat", params)
    [fallback] = fallback_llm.generate("the cat", params)
    assert fallback.outputs[0].token_ids == native.outputs[0].token_ids
    assert fallback.speculation == native.speculation
    assert native.speculation.accepted > 0


def test_the_context_ends_where_rope_would_change(tmp_path, tokenizer, caplog):
    settings = {"pad_token_id": 0, "original_max_position_embeddings": 64, "rope_parameters": LONGROPE}
    model, folder = save_model(tmp_path, tokenizer, "phi3", settings)
    output = tiny.reply_of(LLM(folder).generate([5] * 40, SamplingParams(temperature=0)))
    assert output.token_ids == greedy_tokens(model, [5] * 40, 24)
    assert "is 64 tokens, as its RoPE changes" in caplog.text


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("mamba", {}, "recurrent state"),
        (
            "lfm2",
            {"layer_types": ["conv", "full_attention"], "rope_parameters": DYNAMIC_ROPE},
            "'dynamic'.*recurrent state",
        ),
        ("gemma2", {"head_dim": 8, **OTHER_GEMMA}, "caps its attention scores"),
        ("gpt_neo", {"attention_types": [[["global"], 2]]}, "does not use transformers' attention interface"),
        ("gemma3_text", {"head_dim": 8, "use_bidirectional_attention": True}, "logits change"),
    ],
)
def test_what_cannot_be_paged_is_refused_with_the_reason(tmp_path, tokenizer, family, settings, reason):
    with pytest.raises(ModelError, match=f"cannot run, as .*{reason}"):
        LLM(save_model(tmp_path, tokenizer, family, settings)[1])


def with_own_code(tmp_path, tokenizer, code):
    model, folder = save_model(tmp_path, tokenizer, "llama", {})
    (tmp_path / "own.py").write_text(f"import transformers\nclass Own(transformers.LlamaForCausalLM):\n{code}")
    reconfigure(tmp_path, auto_map={"AutoModelForCausalLM": "own.Own"})
    return model, folder


def reconfigure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@torch.no_grad()
def test_a_models_own_code_runs_only_when_asked(tmp_path, tokenizer):
    code = """
    def forward(self, **arguments):
        output = super().forward(**arguments)
        output.logits *= -1
        return output
    """
    model, folder = with_own_code(tmp_path, tokenizer, code)
    tokens = torch.arange(5, 25)
    for trust, sign in ((False, 1), (True, -1)):
        logits = target_logits(LLM(folder, trust_remote_code=trust), tokens, 7)
        assert_close(logits, sign * model(tokens[None]).logits[0], atol=3e-4, rtol=0)


def test_code_whose_last_bits_depend_on_the_batch_is_detected(tmp_path, tokenizer, caplog):
    code = """
    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda _, __, y: y * (1 + 2e-7 * y.shape[1]))
    """
    _, folder = with_own_code(tmp_path, tokenizer, code)
    LLM(folder, trust_remote_code=True)
    assert "one seed may not give one answer" in caplog.text
    with pytest.raises(OptionError, match="leave out batch_invariant"):
        LLM(folder, trust_remote_code=True, batch_invariant=True)


def test_a_config_cannot_point_at_a_pickle(tmp_path, tokenizer):
    model, folder = save_model(tmp_path, tokenizer, *MAIN_FAMILIES["phi-3"])
    torch.save(model.state_dict(), tmp_path / "adapter_model.bin")
    reconfigure(tmp_path, transformers_weights="adapter_model.bin")
    with pytest.raises(ModelError, match="names a weights file of its own"):
        LLM(folder)


def test_tensors_that_the_config_leaves_out_are_reported(tmp_path, tokenizer, caplog):
    _, folder = save_model(tmp_path, tokenizer, *MAIN_FAMILIES["phi-3"])
    reconfigure(tmp_path, num_hidden_layers=1)
    LLM(folder)
    assert "6 tensors that its config has no place for, such as 'model.layers.1." in caplog.text


def test_an_encoder_decoder_is_refused_from_its_config(tmp_path):
    transformers.T5Config().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="it is an encoder-decoder"):
        LLM(tmp_path)


def test_what_needs_our_own_decoder_says_so(tmp_path, tokenizer, heads, capsys):
    _, folder = save_model(tmp_path / "model", tokenizer, "gpt2", {})
    with pytest.raises(OptionError, match="tensor_parallel_size is for Llama"):
        LLM(folder, tensor_parallel_size=2)
    with pytest.raises(ModelError, match="cannot find the embedding"):
        LLM(folder, speculative_config=heads["eagle"][0])
    assert main(["train-head", folder, "--output", str(tmp_path / "head")]) == 2
    assert "heads are trained for Llama" in capsys.readouterr().err


@pytest.mark.real_model
def test_gpt2_with_distilgpt2():
    llm = LLM(GPT2, speculative_config=tiny.drafting(DISTILGPT2, 4))
    prompt = "My cat Miso is 4. As JSON:"
    [unconstrained, constrained] = llm.generate(
        [prompt] * 2,
        [
            SamplingParams(temperature=0, max_tokens=24),
            SamplingParams(temperature=0, max_tokens=60, structured_outputs={"json": tiny.SMALL_PET}),
        ],
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    assert unconstrained.outputs[0].token_ids == greedy_tokens(model, unconstrained.prompt_token_ids, 24)
    jsonschema.validate(json.loads(constrained.outputs[0].text), tiny.SMALL_PET)
    assert unconstrained.speculation.accepted_by_source["model"] > 0
