"""`surefoot train-head`, from prompts to drafts in the engine."""

import errno
import json
import random
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from surefoot import LLM, ModelError, OptionError, SamplingParams
from surefoot.engine.cli.main import main
from surefoot.engine.models.generated.tiny_families import TINY_FAMILIES
from surefoot.spec_decode.training import trainer
from surefoot.spec_decode.training.examples import Example
from surefoot.workloads import read_workload
from tests.helpers import gguf_files, internals, tiny
from tests.helpers.head_oracles import Speculators
from tests.helpers.proposers import assert_logits_agree, watch_logits

METHODS = ["eagle3", "dspark"]
MAX_TOKENS = 16
QUICK_FLAGS = [
    "--generated",
    "0",
    "--max-tokens",
    str(MAX_TOKENS),
    "--learning-rate",
    "0.02",
    "--draft-vocab-size",
    "200",
]


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    """A file of prompts, half of them with a schema, and one more whose schema is invalid."""
    rng = random.Random(0)
    rows = [{"messages": tiny.user("the cat " + "".join(rng.choices("abcdefgh", k=12)))} for _ in range(96)]
    rows = [row | {"schema": tiny.SMALL_PET} if index % 2 else row for index, row in enumerate(rows)]
    rows.append({"prompt": "x", "id": "broken", "schema": {"type": "text"}})
    path = tmp_path_factory.mktemp("prompts") / "prompts.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture(scope="module")
def few_prompts(prompts):
    path = prompts.with_name("few.jsonl")
    path.write_text("\n".join(prompts.read_text().splitlines()[:16:2]))
    return path


def train(model, prompts, output, *flags):
    return main(["train-head", model, "--prompts", str(prompts), "--output", str(output), *QUICK_FLAGS, *flags])


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_the_engine_has_the_reported_acceptance(learnable_target, target, prompts, tmp_path, capsys, method):
    flags = ["--method", method, "--epochs", "4", "--num-speculative-tokens", "3"]
    assert train(learnable_target, prompts, tmp_path, *flags) == 0
    out, err = capsys.readouterr()
    reported = float(re.match(r"([\d.]+) tokens a pass at 3 drafts, on 1[12] held-out replies to your prompts", out)[1])
    assert reported > 1.5  # the floor: an untrained head gets little but what the grammar forces
    assert all(text in err for text in ("writing replies", "fitting", "prompt 'broken' is left out"))
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "model.safetensors", "held-out.jsonl"}

    config = json.loads(out.partition("speculative_config: ")[2]) | {"num_speculative_tokens": 3, "combine": False}
    config["quantization"] = "none"  # the figure is for the weights as they were saved
    llm = LLM(learnable_target, speculative_config=config)
    rows = read_workload(tmp_path / "held-out.jsonl")
    params = [
        SamplingParams(temperature=0, max_tokens=MAX_TOKENS, structured_outputs=row.schema and {"json": row.schema})
        for row in rows
    ]
    for is_cached in (False, True):
        results = llm.chat([row.messages for row in rows], params)
        assert all(result.num_cached_tokens >= 16 for result in results) == is_cached
        accepted = sum(result.speculation.accepted for result in results)
        passes = sum(result.speculation.target_passes for result in results)
        assert 1 + accepted / passes == pytest.approx(reported, abs=0.006)
    with pytest.raises(ModelError):  # the head was trained for another target
        LLM(target, speculative_config=config)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "updates_in_an_epoch"), [("eagle3", 22), ("dspark", 43)])
def test_a_stopped_run_resumes_to_the_same_head(
    learnable_target, prompts, tmp_path, monkeypatch, capsys, method, updates_in_an_epoch
):
    flags = ["--method", method, "--epochs", "1"]
    assert train(learnable_target, prompts, tmp_path / "whole", *flags) == 0
    update = trainer.Trainer._update
    updates = []

    def interrupt_ninth_update(*arguments):
        updates.append(1)
        if len(updates) == 9:
            raise KeyboardInterrupt
        return update(*arguments)

    monkeypatch.setattr(trainer.Trainer, "_update", interrupt_ninth_update)
    assert train(learnable_target, prompts, tmp_path / "resumed", *flags) == 130
    assert train(learnable_target, prompts, tmp_path / "resumed", *flags, "--seed", "5") == 2
    assert "began with another seed" in capsys.readouterr().err
    assert train(learnable_target, prompts, tmp_path / "resumed", *flags) == 0
    assert len(updates) <= updates_in_an_epoch + 1
    whole = load_file(tmp_path / "whole" / "model.safetensors")
    resumed = load_file(tmp_path / "resumed" / "model.safetensors")
    torch.testing.assert_close(whole, resumed, atol=0.01, rtol=0)


def test_built_in_prompts_are_used_when_none_are_given(learnable_target, tmp_path, capsys):
    flags = ["--generated", "40", "--max-tokens", "6", "--epochs", "1"]
    assert main(["train-head", learnable_target, "--output", str(tmp_path), *flags]) == 0
    assert "1 held-out replies to built-in prompts" in capsys.readouterr().out
    assert json.loads((tmp_path / "config.json").read_text())["speculators_model_type"] == "eagle3"


def test_bad_input_is_refused_and_other_files_are_left_alone(learnable_target, prompts, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    for arguments, message in [
        ((prompts, tmp_path), "not an empty folder"),
        ((prompts, tmp_path / "notes.txt"), "not an empty folder"),
        ((tmp_path / "missing.jsonl", tmp_path / "new"), "cannot read"),
        ((prompts, tmp_path / "new", "--minutes", "0"), "minutes cannot be"),
        ((prompts, tmp_path / "new", "--method", "dspark", "--num-speculative-tokens", "8"), "at most 7 tokens"),
    ]:
        assert train(learnable_target, *arguments) == 2
        assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.slow
@pytest.mark.parametrize("filename", ["progress.partial", "config.json"], ids=["first write", "last write"])
def test_a_run_resumes_after_the_disk_was_full(learnable_target, tmp_path, monkeypatch, capsys, filename):
    write_text = Path.write_text

    def write_to_a_full_disk(path, text):
        if path.name != filename:
            return write_text(path, text)
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    command = ["train-head", learnable_target, "--output", str(tmp_path), "--generated", "4", "--max-tokens", "4"]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_text", write_to_a_full_disk)
        assert main([*command, "--epochs", "1"]) == 2
    assert "free some space, and repeat the command" in capsys.readouterr().err
    assert main([*command, "--epochs", "1"]) == 0
    LLM(learnable_target, speculative_config={"model": tmp_path})


def test_an_example_that_lacks_a_tensor_is_named(tmp_path):
    save_file({"tokens": torch.zeros(2)}, tmp_path / "example.safetensors")
    with pytest.raises(OptionError, match=r"example\.safetensors' lacks the tensor 'features'; delete it"):
        Example.load(tmp_path / "example.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TINY_FAMILIES, "GGUF"])
def test_both_methods_train_for_a_family_on_one_recording(family_model, tokenizer, few_prompts, tmp_path, capsys, name):
    if name == "GGUF":
        target = str(
            gguf_files.save(
                tmp_path / "a.gguf", gguf_files.wide_model(len(tokenizer)), tokenizer, gguf_files.PACKED_TYPES
            )
        )
    else:
        target = family_model(name)
    params = SamplingParams(temperature=0, max_tokens=MAX_TOKENS, ignore_eos=True)
    [expected] = LLM(target, speculative_config="off").generate("the cat", params)
    recorded = []
    for method in METHODS:
        assert train(target, few_prompts, tmp_path / "head", "--method", method, "--epochs", "1", "--keep-work") == 0
        recorded.append({path: path.stat().st_mtime_ns for path in tmp_path.glob("head/work/*.own.safetensors")})
        config = json.loads(capsys.readouterr().out.partition("speculative_config: ")[2])
        assert config["method"] == method
        config |= {"num_speculative_tokens": 2, "combine": False}
        llm = LLM(target, speculative_config=config)
        assert internals.draft_network(llm).embedding is internals.target_model(llm).embedding
        [result] = llm.generate("the cat", params)
        assert result.speculation.drafted_by_source["model"] > 0
        assert result.outputs == expected.outputs
        if name != "GGUF":
            with pytest.raises(ModelError, match="trained on other weights"):
                LLM(family_model(name, noise=0.01), speculative_config=config)
    assert recorded[0] == recorded[1] != {}


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("padding", "settings", "draft_vocab_size"),
    [(0, {}, 999), (8, {"family": "qwen3", "num_attention_heads": 10, "head_dim": 8}, 200)],
    ids=["whole vocabulary", "padded, with heads that do not divide the width"],
)
def test_a_saved_head_drafts_alike_in_speculators(
    tokenizer, few_prompts, tmp_path, method, padding, settings, draft_vocab_size
):
    model = tiny.random_model(len(tokenizer) + padding, **settings)
    target = tiny.save(tmp_path / "target", model, tokenizer)
    head = tmp_path / "head"
    flags = ["--method", method, "--epochs", "1", "--draft-vocab-size", str(draft_vocab_size)]
    assert train(target, few_prompts, head, *flags) == 0
    assert ("d2t" in load_file(head / "model.safetensors")) == (draft_vocab_size < len(tokenizer))

    config = {"model": head, "num_speculative_tokens": 4, "combine": False, "quantization": "none"}
    llm = LLM(target, speculative_config=config)
    seen = watch_logits(llm)
    llm.generate("the cat sat", SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
    assert_logits_agree(seen, Speculators.load(head, model))
