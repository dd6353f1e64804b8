"""Bad input gets one line that names the cause and the fix, and leaves the engine usable."""

import gc
import json
import logging
import re
import shutil
import weakref
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError

from surefoot import LLM, GrammarError, ModelError, OptionError, PromptError, SamplingParams, SurefootError
from surefoot.engine.models.weights import file_store
from surefoot.engine.startup import model_loader
from surefoot.kernels import select
from tests.helpers import internals, tiny


@contextmanager
def refused(kind, message):
    """Expects an error of this kind, whose message is one line and contains `message`."""
    with pytest.raises(kind, match=re.escape(message)) as caught:
        yield
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 1}, "unknown option 'temprature'; did you mean 'temperature'?"),
        ({"temperature": -1}, "temperature cannot be -1: it should be greater than or equal to 0"),
        ({"temperature": float("nan")}, "temperature cannot be nan"),
        ({"top_p": 0}, "top_p cannot be 0"),
        ({"top_k": 1.5}, "top_k cannot be 1.5"),
        ({"max_tokens": 0}, "max_tokens cannot be 0"),
        ({"presence_penalty": 3}, "presence_penalty cannot be 3"),
        ({"stop": [""]}, "stop cannot be ''"),
        ({"allowed_token_ids": []}, "allowed_token_ids cannot be []"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens (5) is above max_tokens (4)"),
        ({"n": 2, "temperature": 0}, "n=2 at temperature 0"),
    ],
)
def test_sampling_options(options, message):
    with refused(OptionError, message):
        SamplingParams(**options)


def test_assignments_are_checked_too():
    params = SamplingParams()
    with refused(OptionError, "did you mean 'top_p'?"):
        params.topp = 0.5
    with refused(OptionError, "top_p cannot be 2"):
        params.top_p = 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_num_seq": 1}, "did you mean 'max_num_seqs'?"),
        ({"speculative_config": "on"}, "give auto, off or a mapping"),
        ({"speculative_config": {"method": "medusa"}}, "method cannot be 'medusa': it should be 'auto', 'ngram', "),
        ({"speculative_config": {"method": "draft_model"}}, "needs a drafter"),
        (
            {"speculative_config": {"method": "ngram", "model": "x"}},
            "belongs to the draft_model, eagle, eagle3, mtp, dflash or dspark method",
        ),
        ({"speculative_config": {"num_speculative_token": 3}}, "did you mean 'num_speculative_tokens'?"),
        ({"speculative_config": {"num_speculative_tokens": 0}}, "num_speculative_tokens cannot be 0"),
        ({"speculative_config": tiny.ngram(8), "max_num_batched_tokens": 8}, "raise max_num_batched_tokens"),
        ({"device": "tpu"}, "device cannot be 'tpu'"),
        ({"device": "cuda:99"}, "torch finds no device 'cuda:99'"),
        ({"gpu_memory_utilization": 0.5}, "is for a GPU"),
        ({"gpu_memory_utilization": 0.5, "num_kv_blocks": 9}, "both size the cache"),
        ({"kernels": "reference", "batch_invariant": True}, "not batch invariant"),
        ({"max_model_len": 257}, "give at most 256"),
        ({"max_model_len": 200, "num_kv_blocks": 2}, "the KV cache holds 32 tokens"),
        ({"kv_cache_memory_bytes": 2**60}, "to what is free"),
    ],
)
def test_engine_options(target, options, message):
    with refused(OptionError, message):
        LLM(target, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "lacks the tensor 'transformer.h.0."),
        ({"architectures": ["LlamaForSequenceClassification"]}, "it is not a causal language model"),
        ({"model_type": "novel"}, "model_type 'novel'"),
        ({"quantization_config": {"bits": 4}}, "is quantized"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}, "set trust_remote_code"),
        ({"hidden_act": "gelu", "intermediate_size": 80}, "has another shape than its config gives for the tensor"),
        ({"intermediate_size": 80}, "its config calls for floats of shape [80, 48]"),
        ({"num_hidden_layers": 3}, "lacks the tensor 'model.layers.2"),
        ({"num_hidden_layers": 1}, "has no place for the tensor 'model.layers.1"),
        (("config.json", None), "it has no config.json"),
        (("config.json", b"{"), "is not a JSON object"),
        (("model.safetensors", None), "has no model.safetensors"),
        (("model.safetensors", b"version https://git-lfs"), "is damaged"),
        (("tokenizer.json", None), "tokenizer"),
    ],
)
def test_broken_checkpoints(tmp_path, target, change, message):
    """`change` is entries for config.json, or a file's name and its new content, where None deletes the file."""
    folder = Path(shutil.copytree(target, tmp_path / "model"))
    if isinstance(change, dict):
        change = "config.json", json.dumps(json.loads((folder / "config.json").read_text()) | change).encode()
    name, content = change
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_bytes(content)
    with refused(ModelError, message):
        LLM(folder)


def test_unknown_models(tmp_path, monkeypatch):
    with refused(ModelError, "no folder or public hub model has that name"):
        LLM(tmp_path / "absent")

    def unreachable(*_, **__):
        raise LocalEntryNotFoundError("offline")

    monkeypatch.setattr(file_store, "hf_hub_download", unreachable)
    with refused(ModelError, "cannot load the model 'nobody/nothing'"):
        LLM("nobody/nothing")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_drafter_with_another_tokenizer(tmp_path, target, tokenizer, family):
    other = tiny.byte_tokenizer(len(tokenizer), ["zebras quickly vex jumpy dwarfs with flowing, humming prose " * 3])
    with refused(ModelError, "has another tokenizer than"):
        LLM(target, speculative_config=tiny.drafting(tiny.save(tmp_path, tiny.random_model(400, family), other)))


def test_a_model_too_large_for_memory(target, monkeypatch):
    monkeypatch.setattr(model_loader, "free_bytes", lambda _: 1000)
    with refused(ModelError, "GB is free"):
        LLM(target)


BAD_REQUESTS = [
    ([5] * 256, {}, PromptError, "the prompt has 256 tokens, but the context (max_model_len) holds 256"),
    ("", {}, PromptError, "the prompt is empty"),
    ([5, 9999], {}, PromptError, "token id 9999"),
    ([-1], {}, PromptError, "token id -1"),
    ("\ud800", {}, PromptError, "not valid Unicode"),
    (None, {}, PromptError, "is not a prompt"),
    ("hi", {"min_tokens": 300}, PromptError, "below min_tokens"),
    ("hi", {"logit_bias": {9999: 1}}, OptionError, "logit_bias has the token id 9999"),
    ("hi", {"logprobs": 21}, OptionError, "above max_logprobs"),
    ("hi", {"structured_outputs": {"jsn": {}}}, OptionError, "did you mean 'json'?"),
    ("hi", {"structured_outputs": {"json": {}, "regex": "a"}}, OptionError, "exactly one of"),
    ("hi", {"structured_outputs": {"json": {"type": 3}}}, GrammarError, "broken at #/type"),
    ("hi", {"structured_outputs": {"grammar": "root ::= x"}}, GrammarError, "uses 'x' on line 1, and has no such rule"),
]


@pytest.mark.parametrize(("prompt", "options", "kind", "message"), BAD_REQUESTS)
def test_a_bad_request_raises_alone_and_is_marked_in_a_batch(speculating, caplog, prompt, options, kind, message):
    good = SamplingParams(seed=1, max_tokens=8)
    bad = SamplingParams(**options)
    with refused(kind, message):
        speculating.generate(prompt, bad)
    before, failed, after = speculating.generate(["hi", prompt, "hi"], [good, bad, good])
    assert before.outputs == after.outputs == speculating.generate("hi", good)[0].outputs
    assert (type(failed.error), failed.outputs[0].finish_reason) == (kind, "error")
    assert f"request 1 failed: {failed.error}" in caplog.text


@pytest.mark.parametrize("chat", ["hi", [{"content": "hi"}], [{"role": "user", "content": [{"type": "image"}]}]])
def test_bad_chats(plain, chat):
    with refused(PromptError, "message"):
        plain.chat(chat)


def test_an_interrupt_leaves_the_engine_usable(speculating):
    def interrupt(logits, prefixes):
        if prefixes.output_lengths.max() > 4:
            raise KeyboardInterrupt
        return logits

    good = SamplingParams(seed=1, max_tokens=30, structured_outputs={"json": tiny.SMALL_PET})
    expected = speculating.generate("hi", good)[0].outputs
    with pytest.raises(KeyboardInterrupt):
        speculating.generate(["hi"] * 99, [good] * 9 + [SamplingParams(logits_processors=[interrupt])] * 90)
    assert tiny.is_empty(speculating)
    assert speculating.generate("hi", good)[0].outputs == expected


def test_close_frees_the_model(target):
    gc.disable()
    try:
        with LLM(target) as llm:
            results = llm.generate(["hi", ""], SamplingParams(max_tokens=3))
            model = weakref.ref(internals.target_model(llm))
        assert model() is None
    finally:
        gc.enable()
    assert results[0].finished
    with refused(SurefootError, "is closed"):
        llm.generate("hi")


def test_a_batch_can_show_progress(plain, capsys):
    plain.generate(["a", "b", "c"], SamplingParams(max_tokens=2), use_tqdm=True)
    assert "3/3" in capsys.readouterr().err


def test_missing_compiled_kernels_are_reported_once(target, monkeypatch, caplog):
    monkeypatch.setattr(select, "named_builds", dict)
    select._warn_once.cache_clear()
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            assert tiny.reply_of(LLM(target).generate("hi", SamplingParams(max_tokens=2, ignore_eos=True))).token_ids
    assert caplog.text.count("reference path") == 1
    with refused(OptionError, "set kernels to one of auto, reference"):
        select.select_kernels(torch.device("cpu"), "avx2")
